"""A file of kept rows: JSON Lines with `record`, and optionally `sample` and `job_id`."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ._errors import DataError
from ._part import Integers
from ._table import Table

# For each job, each record's samples (None for all of them) and the line that names them.
_Wanted = dict[str, dict[int, dict[int | None, int]]]


def kept_numbers(table: Table, path: Path) -> Integers:
    """The table's rows that the file names, ascending. Each line must name one."""
    wanted = _read(path, {folder.manifest["job_id"] for folder in table.folders})
    records = {job_id: np.array(sorted(own), np.int64) for job_id, own in wanted.items()}
    missing = {line for own in wanted.values() for named in own.values() for line in named.values()}
    numbers = []
    for part, start in zip(table.parts, table.starts.tolist(), strict=False):
        first, end = np.searchsorted(records[part.job_id], [part.record_start, part.record_end])
        if first == end:
            continue
        index = part.index
        rows = zip(
            index.record[index.place].tolist(), index.sample[index.place].tolist(), strict=True
        )
        for number, (record, sample) in enumerate(rows, start):
            named = wanted[part.job_id].get(record, {})
            if lines := {named[key] for key in (sample, None) if key in named}:
                numbers.append(number)
                missing -= lines
    if missing:
        others = f" (nor those of {len(missing) - 1:,} more lines)" if len(missing) > 1 else ""
        raise DataError(f"{path}:{min(missing)}: the data has no such row{others}")
    return np.array(numbers, np.int64)


def _read(path: Path, job_ids: set[str]) -> _Wanted:
    wanted: _Wanted = {job_id: {} for job_id in job_ids}
    for number, line in _lines(path):
        try:
            job_id, record, sample = _parse(line, job_ids)
        except ValueError as error:
            raise DataError(f"{path}:{number}: {error}") from None
        wanted[job_id].setdefault(record, {}).setdefault(sample, number)
    return wanted


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not text in UTF-8") from error


def _parse(line: str, job_ids: set[str]) -> tuple[str, int, int | None]:
    try:
        entry = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not a line of JSON: {error.msg}") from None
    if not isinstance(entry, dict) or entry.get("record") is None:
        raise ValueError('expected an object such as {"record": 7, "sample": 0}')
    job_id = entry.get("job_id")
    if job_id is None and len(job_ids) > 1:
        raise ValueError('"job_id" is needed, because several folders are joined')
    if job_id is not None and (not isinstance(job_id, str) or job_id not in job_ids):
        raise ValueError(f"no folder has the job_id {job_id!r}")
    sample = None if entry.get("sample") is None else _whole(entry["sample"], "sample")
    return job_id or next(iter(job_ids)), _whole(entry["record"], "record"), sample


def _whole(value: object, name: str) -> int:
    """pandas writes 7.0 for 7 in a column that has had a gap."""
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or value % 1
        or not 0 <= value < 2**53
    ):
        raise ValueError(f'"{name}" is {value!r}, not a whole number from 0')
    return int(value)
