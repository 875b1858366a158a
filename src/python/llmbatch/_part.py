"""One part file.

A file is open only during a call, so there is no handle to run out of, to go stale on NFS, or to
share with a forked worker.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  (registers the zstd filter)
import numpy as np
from numpy.typing import NDArray

from ._errors import DataError

Row = dict[str, Any]
Integers = NDArray[np.int64]

# Rows that lie closer than this are read as one: the gap is cheaper than another call.
_GAP_BYTES = 256 << 10
# About the most that one call reads, unless a row is longer.
_RUN_BYTES = 1 << 20


@contextmanager
def open_part(path: Path, job_id: str) -> Iterator[h5py.File]:
    """Whatever goes wrong with the file, also inside the block, is a DataError that names it."""
    try:
        # Through a file object HDF5 takes no lock, and shares nothing with the user's own handles.
        # Reads ascend, so only the last chunk is used again; a larger cache is slower.
        with path.open("rb", buffering=0) as stream, h5py.File(stream, "r", rdcc_nslots=1) as file:
            if file.attrs["job_id"] != job_id.encode():
                raise DataError(f"{path} is of another job than the manifest that was read")
            yield file
    except DataError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError, OverflowError) as error:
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
                dataset, start = (
                    (_dataset(file, "tokens/id"), index.token_start)
                    if name == "input_ids"
                    else (_dataset(file, f"targets/{name}"), index.target_start)
                )
                slices = _read_slices(dataset, start[places[order]], start[places[order] + 1])
                for row, values in zip(in_file_order, slices, strict=True):
                    row[name] = values
        return result

    def details(self, rows: Integers) -> Iterator[Row]:
        index = self.index
        lines = self._lines("rows/json")
        for place in index.place[rows].tolist():
            yield {
                "job_id": self.job_id,
                "record": int(index.record[place]),
                "sample": int(index.sample[place]),
                "prompt_length": int(index.prompt_length[place]),
                "token_count": int(index.token_start[place + 1] - index.token_start[place]),
                "target_count": int(index.target_start[place + 1] - index.target_start[place]),
            } | json.loads(lines[place])

    def read_rejects(self) -> list[Row]:
        lines = self._lines("rejects/json") if self.rejects else []
        rejects = [{"job_id": self.job_id} | json.loads(line) for line in lines]
        return sorted(rejects, key=lambda reject: reject["record"])

    def _lines(self, name: str) -> list[bytes]:
        with open_part(self.path, self.job_id) as file:
            text: bytes = file[name][:].tobytes()
        return text.splitlines()


def part_name(number: int) -> str:
    return f"part-{number:06}.h5"


def _dataset(file: h5py.File, name: str) -> h5py.Dataset:
    """file[name], in a fraction of its time."""
    return h5py.Dataset(h5py.h5d.open(file.id, name.encode()), readonly=True)


@lru_cache(maxsize=64)
def _read_index(part: Part) -> RowIndex:
    names = ("record", "sample", "prompt_length", "token_start", "target_start")
    with open_part(part.path, part.job_id) as file:
        columns = {name: _dataset(file, f"rows/{name}")[:].astype(np.int64) for name in names}
        first = file.attrs["record_start"]
    if (first, len(columns["record"])) != (part.record_start, part.rows):
        raise DataError(
            f"{part.path} has {len(columns['record'])} rows from record {first}, "
            f"and should have {part.rows} from record {part.record_start}"
        )
    return RowIndex(place=np.lexsort((columns["sample"], columns["record"])), **columns)


def _read_slices(dataset: h5py.Dataset, starts: Integers, ends: Integers) -> Iterator[NDArray[Any]]:
    """dataset[start:end] for ascending slices, with one read for each run of near ones."""
    item_bytes = dataset.dtype.itemsize * math.prod(dataset.shape[1:])
    apart = (starts[1:] - ends[:-1]) * item_bytes > _GAP_BYTES
    breaks = np.flatnonzero(apart | (np.diff(starts * item_bytes // _RUN_BYTES) > 0)) + 1
    slices = list(zip(starts.tolist(), ends.tolist(), strict=True))
    for first, last in pairwise([0, *breaks.tolist(), len(slices)]):
        offset = slices[first][0]
        run = dataset[offset : slices[last - 1][1]]
        for start, end in slices[first:last]:
            yield run[start - offset : end - offset].copy()
