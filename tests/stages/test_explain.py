from helpers import numbered

import tfbridge as tb


def promises(data):
    lines = data.explain().partition("Promises\n")[2].splitlines()
    return [line.split(": ", 1)[1] for line in lines]


def test_it_lists_the_stages_and_their_levels(tmp_path):
    data = numbered(tmp_path, [2, 2])
    chain = tb.mix([data.shuffle(), data.map(dict)], [3, 1]).filter(bool, batched=True).batch(2)
    assert chain.explain().partition("\nPromises")[0].splitlines() == [
        "Stages",
        "  - tfrecord: 2 files  on references",
        "    shuffle()          on references",
        "  - tfrecord: 2 files  on references",
        "    map                on examples",
        "  mix(3, 1)            on references",
        "  filter               on columns",
        "  batch(2)             on references",
    ]


def test_it_names_the_first_stage_that_loses_a_promise(tmp_path):
    plain = numbered(tmp_path, [2, 2])
    assert promises(plain.shuffle().batch(2)) == ["yes"] * 3
    length, steps, elastic = promises(plain.flat_map(list).filter(bool).batch(2))
    assert "flat_map" in length and "flat_map" in elastic and "tb.Loader" in steps
    assert "for ever" in promises(plain.repeat())[0]
    assert "even=False" in promises(plain.shard(even=False))[1]
    assert 'shard(by="records")' in promises(plain.shard(by="files"))[2]
    assert promises(plain.shard(by="files").shard(by="records").batch(2)) == ["yes"] * 3
    assert "fill no step" in promises(plain.batch(1))[1]
    assert "resuming only" in promises(plain.bucket("id", batch_size=2))[2]
    length, steps, elastic = promises(numbered(tmp_path, [2, 2], "gzip").batch(2))
    assert (length, steps, "cannot seek" in elastic) == ("yes", "yes", True)
