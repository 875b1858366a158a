"""The order of a shuffled epoch.

A row alone costs a whole chunk of each dataset, so rows are read in blocks: neighbours in a part's
file. The blocks are shuffled and laid end to end, and each reader takes a stretch of that sequence.
It reads its stretch one window at a time, and shuffles the window's rows. All of this follows from
the parts' counts, so a reader opens only the parts of the window that it is at.
"""

from collections.abc import Iterator

import numpy as np

from ._part import Integers
from ._table import Table

# Whatever its size, a block costs about as much as 4 MiB more of rows would: its part is opened,
# and the chunks at its ends are decoded whole.
_BLOCKS_PER_WINDOW = 16
_MIN_BLOCKS_PER_RANK = 64


class EpochOrder:
    """`subset` has the table's numbers of the rows, ascending; None stands for all."""

    def __init__(
        self,
        table: Table,
        subset: Integers | None,
        row_bytes: Integers,
        *,
        seed: int,
        epoch: int,
        world_size: int,
        buffer_bytes: int,
    ) -> None:
        self._table, self._subset, self._row_bytes = table, subset, row_bytes
        self._key, self._buffer_bytes = (seed, epoch), buffer_bytes
        self._edges = table.starts if subset is None else np.searchsorted(subset, table.starts)
        rows = np.diff(self._edges)
        # Small data gets small blocks, so that each rank's share is a fair sample.
        fair_bytes = int(rows @ row_bytes) // (_MIN_BLOCKS_PER_RANK * world_size)
        block_rows = np.maximum(min(buffer_bytes // _BLOCKS_PER_WINDOW, fair_bytes) // row_bytes, 1)
        counts = -(-rows // block_rows)
        part = np.repeat(np.arange(len(rows)), counts)
        nth = np.arange(len(part)) - (np.cumsum(counts) - counts)[part]
        first, end = (rows[part] * n // counts[part] for n in (nth, nth + 1))
        order = self._permutation(len(part), 0)
        self._part, self._first = part[order], first[order]
        self._starts = np.concatenate([[0], np.cumsum((end - first)[order])])

    def windows(self, first: int, count: int, skip: int) -> Iterator[Integers]:
        """The table's numbers for `count` rows of the sequence from `first`, less the first `skip`.

        Past its end the sequence starts again.
        """
        total = int(self._starts[-1])
        while count > 0:
            first %= total
            end = self._window_end(first, min(first + count, total))
            if skip < end - first:
                numbers = self._numbers(first, end)
                yield numbers[self._permutation(len(numbers), first + 1)][skip:]
            skip, count, first = max(skip - (end - first), 0), count - (end - first), end

    def _blocks(self, first: int, end: int) -> Iterator[tuple[int, int, int]]:
        """For each block in that stretch: its part, and its range of the part's chosen rows."""
        block = int(np.searchsorted(self._starts, first, side="right")) - 1
        while first < end:
            stop = min(int(self._starts[block + 1]), end)
            offset = int(self._first[block] - self._starts[block])
            yield int(self._part[block]), first + offset, stop + offset
            block, first = block + 1, stop

    def _window_end(self, first: int, limit: int) -> int:
        size, end = 0, first
        for part, start, stop in self._blocks(first, limit):
            size += (stop - start) * int(self._row_bytes[part])
            if size > self._buffer_bytes and end > first:
                break
            end += stop - start
        return end

    def _numbers(self, first: int, end: int) -> Integers:
        blocks = []
        known, numbers = -1, np.empty(0, np.int64)
        for part, start, stop in sorted(self._blocks(first, end)):
            if part != known:
                known, numbers = part, self._in_file_order(part)
            blocks.append(numbers[start:stop].copy())
        return np.concatenate(blocks)

    def _in_file_order(self, part: int) -> Integers:
        first, end = self._edges[part : part + 2]
        numbers = np.arange(first, end) if self._subset is None else self._subset[first:end]
        places = self._table.parts[part].index.place[numbers - self._table.starts[part]]
        return numbers[np.argsort(places)]

    def _permutation(self, count: int, purpose: int) -> Integers:
        """From raw bits, because NumPy keeps those the same across versions, and not shuffles."""
        bits = np.random.PCG64([*self._key, purpose]).random_raw(count)
        return np.argsort(bits, kind="stable")
