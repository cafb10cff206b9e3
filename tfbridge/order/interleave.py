"""tf.data's `interleave`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from tfbridge.order.refs import Block, BlockReader, Blocks, Refs, concatenate

_BLOCK = 4096


def interleave(inputs: Iterator[Iterable[Block]], cycle_length: int, block_length: int) -> Blocks:
    """Take `block_length` references in turn from each of `cycle_length` open inputs."""
    if cycle_length == 1:
        for blocks in inputs:
            yield from blocks
        return
    slots: list[BlockReader | None] = [None] * cycle_length
    more_inputs = True
    while more_inputs or any(slots):
        for place, reader in enumerate(slots):
            if reader is None:
                opened = next(inputs, None)
                if opened is None:
                    more_inputs = False
                    continue
                reader = slots[place] = BlockReader(opened)
            if reader.available(block_length) < block_length:
                slots[place] = None  # meeting the end costs the turn, even with nothing read
            yield from reader.stream(block_length)
        while all(slots) or not more_inputs:
            refs = _whole_rounds([reader for reader in slots if reader], block_length)
            if refs is None:
                break
            yield refs


def _whole_rounds(readers: list[BlockReader], block_length: int) -> Refs | None:
    """Many rounds at once, as far as no input can end in them."""
    at_hand = min((reader.at_hand() for reader in readers), default=0)
    rounds = min(at_hand, _BLOCK) // block_length
    if not rounds:
        return None
    refs = concatenate(
        [block for reader in readers for block in reader.read(rounds * block_length)]
    )
    by_input = np.arange(len(refs)).reshape(len(readers), rounds, block_length)
    return refs.gather(by_input.transpose(1, 0, 2).ravel())
