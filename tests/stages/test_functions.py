"""A function that is right in a plain loop is right in a dataset."""

import threading
import time

import numpy as np
import pytest
import torch
from helpers import Arrays, flat, numbered

import tfbridge as tb

PATIENCE = 60  # seconds; only a failing test waits this long


class Watch:
    """Makes functions that log their calls, and sleep so that any overlap would show."""

    def __init__(self):
        self.calls, self.inside, self.most = [], [], 0

    def function(self, name, result=lambda one: one):
        def call(one, *rng):
            self.inside.append(name)
            self.most = max(self.most, len(self.inside))
            self.calls += [(name, number) for number in one["id"].reshape(-1).tolist()]
            time.sleep(0.0002)
            self.inside.pop()
            return result(one)

        return call

    def seen_by(self, name):
        return [number for caller, number in self.calls if caller == name]


class Uneven(Arrays):
    """Earlier batches often load more slowly than later ones."""

    def load(self, refs, memory):
        time.sleep(0.002 * (int(refs.record[0]) * 7 % 3))
        return super().load(refs, memory)


def pictures(count=48):
    source = Uneven(id=np.arange(count), image=np.zeros((count, 4, 4, 3), np.uint8))
    return tb.Dataset(source).options(threads=4)


FLIP = {"image": [tb.vision.Flip()]}
CHAINS = {
    "maps": lambda data, f: data.map(f("a")).random_map(f("b")),
    "around a transform": lambda data, f: data.map(f("a")).transform(FLIP).map(f("b")),
    "filter": lambda data, f: data.filter(f("a", bool)).map(f("b")),
    "flat_map": lambda data, f: data.map(f("a")).flat_map(f("b", lambda one: [one])),
    "mix": lambda data, f: tb.mix([data.map(f("a"))]).map(f("b")),
}


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_functions_run_one_call_at_a_time_in_order(name, batched):
    watch = Watch()
    data = CHAINS[name](pictures(), watch.function)
    assert flat(data.batch(4).map(watch.function("c")) if batched else data) == list(range(48))
    assert watch.most == 1
    for function in "abc"[: 2 + batched]:
        assert watch.seen_by(function) == list(range(48))


@pytest.mark.parametrize("batched", [False, True])
def test_global_generators_are_drawn_from_as_in_a_plain_loop(batched):
    def noisy(one):
        return {"id": one["id"] + torch.rand(())}

    torch.manual_seed(0)
    expected = [noisy(noisy({"id": torch.tensor(n)})) for n in range(48)]
    torch.manual_seed(0)
    data = pictures().map(noisy).map(noisy)
    assert flat(data.batch(4) if batched else data) == flat(expected)


def test_a_flat_map_may_keep_state(tmp_path):
    waiting = []

    def triples(one):
        waiting.append(int(one["id"]))
        if len(waiting) == 3:
            yield {"id": np.array(waiting)}
            waiting.clear()

    data = numbered(tmp_path, [1000, 2000]).flat_map(triples).options(threads=4)
    assert flat(data.batch(8)) == list(range(3000))


@pytest.mark.parametrize("method", ["map", "random_map", "filter", "flat_map"])
def test_threads_lets_that_many_calls_run_at_once(method):
    together, watch = threading.Barrier(5), Watch()

    def meet(one):
        if one["id"] < 5:
            together.wait(PATIENCE)
        return [one] if method == "flat_map" else one

    class OneByOne(Arrays):
        def load(self, refs, memory):
            loaded.wait(PATIENCE)  # so that the first groups stay single
            return super().load(refs, memory)

    loaded = threading.Event()
    threading.Timer(0.2, loaded.set).start()
    data = getattr(tb.Dataset(OneByOne(id=np.arange(40))), method)
    assert flat(data(watch.function("a", meet), threads=5)) == list(range(40))
    watch = Watch()
    flat(pictures().map(watch.function("a"), threads=2).batch(2))
    assert watch.most <= 2
    with pytest.raises(ValueError, match="threads must be at least 1"):
        data(meet, threads=0)


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_function_may_reuse_its_array(zeros):
    array = zeros(1)

    def refilled(one):
        array[0] = one["id"]
        return {"id": array}

    def twice(one):
        for step in (0, 0.5):
            yield refilled({"id": one["id"] + step})

    for data in (pictures(8).map(refilled), pictures(8).flat_map(lambda one: [refilled(one)])):
        assert flat(list(data)) == flat(data.batch(4)) == list(range(8))
    assert flat(pictures(4).flat_map(twice).batch(4)) == [n / 2 for n in range(8)]


def test_loading_goes_on_while_a_function_runs():
    later_loaded = threading.Event()

    class Signalling(Arrays):
        def load(self, refs, memory):
            if refs.record[0]:
                later_loaded.set()
            return super().load(refs, memory)

    data = tb.Dataset(Signalling(id=np.arange(8))).options(threads=2)
    assert flat(data.map(lambda one: {"id": later_loaded.wait(PATIENCE)}).batch(4)) == [True] * 8


@pytest.mark.parametrize("failing", ["a", "b"])
def test_an_error_comes_after_the_examples_before_it(failing):
    def function(name):
        return lambda one: 1 // 0 if (name, one["id"]) == (failing, 21) else one

    seen = []
    with pytest.raises(ZeroDivisionError):
        seen.extend(iter(CHAINS["around a transform"](pictures(), function)))
    assert flat(seen) == list(range(21))
