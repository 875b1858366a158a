"""Rows that `--max-tokens` cut, and that a later job with `--after` made again."""

from collections import defaultdict

import numpy as np

from ._errors import DataError
from ._folder import Folder
from ._part import Integers
from ._table import Table


def current_numbers(table: Table) -> Integers | None:
    """The table's rows that no other of its rows replaces, ascending; None if that is all."""
    replaced = _replaced_rows(table.folders)
    numbers = []
    for part, start in zip(table.parts, table.starts.tolist(), strict=False):
        if (rows := replaced.get(part.job_id)) is None:
            continue
        first, end = np.searchsorted(rows[:, 0], [part.record_start, part.record_end])
        if first == end:
            continue
        index = part.index
        present = _keys(index.record[index.place] - part.record_start, index.sample[index.place])
        wanted = _keys(rows[first:end, 0] - part.record_start, rows[first:end, 1])
        if not np.isin(wanted, present).all():
            raise DataError(f"{part.path} lacks a row that a later folder says it replaces")
        numbers.append(start + np.searchsorted(present, wanted))
    if not numbers:
        return None
    is_current = np.ones(len(table), bool)
    is_current[np.concatenate(numbers)] = False
    return np.flatnonzero(is_current)


def _keys(records: Integers, samples: Integers) -> Integers:
    return records << 32 | samples


def _replaced_rows(folders: list[Folder]) -> dict[str, Integers]:
    """For each job, (record, sample) of its rows that are replaced, by record."""
    joined = {folder.manifest["job_id"] for folder in folders}
    found = defaultdict(list)
    for folder in folders:
        earlier = folder.manifest["settings"].get("after", [])
        if joined.isdisjoint(earlier):
            continue
        for part in folder.parts:
            rows = part.read_replaced() if part.rows else np.empty((0, 3), np.int64)
            for number in np.unique(rows[:, 0]).tolist():
                if number >= len(earlier):
                    raise DataError(f"{part.path} replaces a row of no folder in its manifest")
                found[earlier[number]].append(rows[rows[:, 0] == number, 1:])
    merged = {job_id: np.concatenate(rows) for job_id, rows in found.items()}
    return {job_id: rows[np.argsort(rows[:, 0])] for job_id, rows in merged.items()}
