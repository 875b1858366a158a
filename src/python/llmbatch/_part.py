"""One part file.

A file is open only during a call, so there is no handle to run out of, to go stale on NFS, or to
share with a forked worker.
"""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ._errors import DataError
from ._stored_array import StoredArray

Row = dict[str, Any]
Integers = NDArray[np.int64]

# Rows that lie closer than this are read as one: the gap is cheaper than another call.
_GAP_BYTES = 32 << 10
# About the most that one call reads, unless a row is longer.
_RUN_BYTES = 1 << 20

COUNTS = ("rows", "tokens", "targets", "rejects")


@contextmanager
def open_part(path: Path, job_id: str) -> Iterator[h5py.File]:
    """Whatever goes wrong with the file, also inside the block, is a DataError that names it."""
    try:
        # Through a file object HDF5 takes no lock, and shares nothing with the user's own handles.
        with path.open("rb", buffering=0) as stream, h5py.File(stream, "r") as file:
            if file.attrs["job_id"] != job_id.encode():
                raise DataError(f"{path} is of another job than the manifest that was read")
            yield file
    except DataError:
        raise
    except (OSError, LookupError, RuntimeError, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise DataError(f"cannot read {path}: {os.strerror(error.errno)}") from error
        raise DataError(
            f"cannot read {path}: {error}; `llmbatch verify` lists the damaged parts"
        ) from error


@dataclass(frozen=True)
class RowIndex:
    """Where a part's rows lie. `place` maps record order to the file's, which the rest have."""

    place: Integers
    record: Integers
    sample: Integers
    prompt_length: Integers
    token_start: Integers
    target_start: Integers


@dataclass(frozen=True, eq=False)
class Part:
    """Its rows are numbered from 0, by record and then by sample."""

    folder: Path
    job_id: str
    vocab_size: int
    number: int
    record_start: int
    record_end: int
    rows: int
    tokens: int
    targets: int
    rejects: int

    @property
    def path(self) -> Path:
        return self.folder / part_name(self.number)

    @property
    def index(self) -> RowIndex:
        return _read_index(self)

    def read(self, rows: Integers, columns: Sequence[str]) -> list[Row]:
        """The rows, in the order asked for. Each owns its arrays."""
        index = self.index
        places = index.place[rows]
        result: list[Row] = [
            {"record": record, "sample": sample, "prompt_length": prompt_length}
            for record, sample, prompt_length in zip(
                index.record[places].tolist(),
                index.sample[places].tolist(),
                index.prompt_length[places].tolist(),
                strict=True,
            )
        ]
        order = np.argsort(places)
        in_file_order = [result[i] for i in order]
        with open_part(self.path, self.job_id) as file:
            for name in columns:
                array, start = (
                    (StoredArray(file, "tokens/id"), index.token_start)
                    if name == "input_ids"
                    else (StoredArray(file, f"targets/{name}"), index.target_start)
                )
                slices = _read_slices(array, start[places[order]], start[places[order] + 1])
                for row, values in zip(in_file_order, slices, strict=True):
                    row[name] = values
        return result

    def details(self, rows: Integers) -> Iterator[Row]:
        index = self.index
        lines = self._lines("rows/json", self.rows)
        for place in index.place[rows].tolist():
            yield {
                "job_id": self.job_id,
                "record": int(index.record[place]),
                "sample": int(index.sample[place]),
                "prompt_length": int(index.prompt_length[place]),
                "token_count": int(index.token_start[place + 1] - index.token_start[place]),
                "target_count": int(index.target_start[place + 1] - index.target_start[place]),
            } | self._parsed(lines[place])

    def read_replaced(self) -> Integers:
        """For a job with `--after`: (folder, record, sample) of each row that ours replace."""
        with open_part(self.path, self.job_id) as file:
            self.check_attributes(file)
            replaced = np.column_stack(
                [StoredArray(file, f"rows/{name}").whole() for name in ("replaces", "sample")]
            )
            return replaced[replaced[:, 0] >= 0].astype(np.int64)

    def read_rejects(self) -> list[Row]:
        lines = self._lines("rejects/json", self.rejects)
        rejects = [{"job_id": self.job_id} | self._parsed(line) for line in lines]
        return sorted(rejects, key=lambda reject: reject["record"])

    def check_attributes(self, file: h5py.File) -> None:
        """They must agree with the manifest and with _SUCCESS, from which a Part is made."""
        stated = {
            name: getattr(self, name) for name in ("record_start", "record_end", "vocab_size")
        }
        for name, value in stated.items():
            if (found := file.attrs[name]) != value:
                raise DataError(f"{self.path} has {name} {found}, and manifest.json says {value}")
        for name, found in read_counts(file).items():
            if found != (value := getattr(self, name)):
                raise DataError(f"{self.path} has {found} {name}, and _SUCCESS says {value}")
        if (asked := file.attrs.get("asked_row_count", self.rows)) != self.rows:
            raise DataError(f"{self.path} has {self.rows} rows, and its records asked for {asked}")

    def _lines(self, name: str, count: int) -> list[bytes]:
        with open_part(self.path, self.job_id) as file:
            lines = StoredArray(file, name).whole().tobytes().splitlines()
        if len(lines) != count:
            raise DataError(
                f"{self.path} has {len(lines)} lines in {name}, and should have {count}"
            )
        return lines

    def _parsed(self, line: bytes) -> Row:
        try:
            return dict(json.loads(line))
        except (ValueError, TypeError) as error:
            raise DataError(f"{self.path} has a line that is no JSON object: {error}") from error


def part_name(number: int) -> str:
    return f"part-{number:06}.h5"


def read_counts(file: h5py.File) -> dict[str, int]:
    return {name: int(file.attrs[f"{name.removesuffix('s')}_count"]) for name in COUNTS}


@lru_cache(maxsize=64)
def _read_index(part: Part) -> RowIndex:
    names = ("record", "sample", "prompt_length", "token_start", "target_start")
    with open_part(part.path, part.job_id) as file:
        part.check_attributes(file)
        columns = {n: StoredArray(file, f"rows/{n}").whole().astype(np.int64) for n in names}
        for name, values in columns.items():
            if len(values) != part.rows + name.endswith("_start"):
                raise ValueError(f"rows/{name} has {len(values)} items for {part.rows} rows")
    return RowIndex(place=np.lexsort((columns["sample"], columns["record"])), **columns)


def _read_slices(array: StoredArray, starts: Integers, ends: Integers) -> Iterator[NDArray[Any]]:
    """array[start:end] for ascending slices, with one read for each run of near ones."""
    apart = (starts[1:] - ends[:-1]) * array.item_bytes > _GAP_BYTES
    breaks = np.flatnonzero(apart | (np.diff(starts * array.item_bytes // _RUN_BYTES) > 0)) + 1
    slices = list(zip(starts.tolist(), ends.tolist(), strict=True))
    for first, last in pairwise([0, *breaks.tolist(), len(slices)]):
        offset = slices[first][0]
        run = array.read(offset, slices[last - 1][1])
        for start, end in slices[first:last]:
            yield run[start - offset : end - offset].copy()
