"""The rows of all folders as one table, numbered from 0 by folder, record and sample."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._errors import DataError
from ._folder import Column, Folder
from ._part import Integers, Part, Row
from ._vocabulary import check_same_tokenizer

# What a row costs in memory beside its values: a dict and the arrays' headers.
_ROW_OVERHEAD_BYTES = 1500


class Table:
    """It never changes and holds no file, so subsets, threads and processes share it freely."""

    def __init__(self, folders: Sequence[Folder]) -> None:
        for folder in folders[1:]:
            check_same_tokenizer(folders[0], folder)
        filled = [folder for folder in folders if folder.parts]
        for folder in filled[1:]:
            _check_same_kind(filled[0], folder)
        self.folders = list(folders)
        self.columns = _widest_columns(filled)
        self._uniform = all(folder.columns == self.columns for folder in filled)
        self.kd_temperatures = filled[0].kd_temperatures if filled else ()
        self.parts = [part for folder in folders for part in folder.parts]
        self.starts: Integers = np.cumsum([0, *(part.rows for part in self.parts)], dtype=np.int64)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def part_of(self, numbers: Integers) -> Integers:
        return np.searchsorted(self.starts, numbers, side="right") - 1

    def runs(self, numbers: Integers) -> Iterator[tuple[Part, Integers]]:
        """Each run of neighbours that are in one part, with their numbers in that part."""
        owners = self.part_of(numbers)
        first = 0
        for end in (np.flatnonzero(np.diff(owners, append=-1)) + 1).tolist():
            yield self.parts[owners[first]], numbers[first:end] - self.starts[owners[first]]
            first = end

    def read(self, numbers: Integers, columns: Sequence[str]) -> list[Row]:
        """The rows in the order asked for, with one visit to each part."""
        order = np.argsort(numbers)
        rows = [
            self._complete(row, part)
            for part, own in self.runs(numbers[order])
            for row in part.read(own, columns)
        ]
        return [rows[i] for i in np.argsort(order).tolist()]

    def row_bytes(self, columns: Sequence[str]) -> Integers:
        """For each part, the memory that its mean row takes."""
        stored = [self.columns[name] for name in columns if name != "input_ids"]
        target = sum(column.dtype.itemsize * int(np.prod(column.shape)) for column in stored)
        sizes = [(p.targets * target + p.tokens * 4) // max(p.rows, 1) for p in self.parts]
        return np.array(sizes, np.int64) + _ROW_OVERHEAD_BYTES

    def _complete(self, row: Row, part: Part) -> Row:
        if not self._uniform:
            for name in row.keys() & self.columns.keys():
                row[name] = _widened(row[name], self.columns[name])
        row["vocab_size"] = part.vocab_size
        if "log_normalizer" in row:
            row["kd_temperatures"] = np.array(self.kd_temperatures, np.float32)
        return row


def _kind(folder: Folder) -> dict[str, str]:
    draws = folder.columns.get("draw_ids")
    return {
        "--logprobs": "all" if "logprobs" in folder.columns else "a number",
        "--draws": str(draws.shape[0] if draws else 0),
        "--query-ids": "given" if "query_ids" in folder.columns else "not given",
        "--kd-temperatures": ",".join(map(str, folder.kd_temperatures)) or "none",
    }


def _check_same_kind(first: Folder, other: Folder) -> None:
    for option, value in _kind(first).items():
        if (theirs := _kind(other)[option]) != value:
            raise DataError(
                f"cannot join the folders: {option} is {value} in {first.path} "
                f"and {theirs} in {other.path}"
            )


def _widest_columns(folders: Sequence[Folder]) -> dict[str, Column]:
    return {
        name: Column(
            np.result_type(*{folder.columns[name].dtype for folder in folders}),
            max(folder.columns[name].shape for folder in folders),
        )
        for name in (folders[0].columns if folders else ())
    }


def _widened(values: NDArray[Any], column: Column) -> NDArray[Any]:
    """Fills up with the entries that `--mass` leaves, which hold no probability."""
    if values.shape[1:] == column.shape:
        return values.astype(column.dtype, copy=False)
    absent = -1 if column.dtype.kind == "i" else -np.inf
    wide = np.full((len(values), *column.shape), absent, column.dtype)
    wide[:, : values.shape[1]] = values
    return wide
