"""Records as Parquet files, a row group at a time. The only user of pyarrow."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from .._part import Row

_GROUP_BYTES = 16 << 20
_GROUPS_IN_FILE = 64
_VALUE_OVERHEAD_BYTES = 128


def write_parquet(
    records: Iterable[Row], folder: Path, file_rows: int | None, about: str | None = None
) -> None:
    """A value is an array of one or two dimensions, an integer, or a string or None.

    `about` goes into each file's metadata.
    """
    records = iter(records)
    for number, first in enumerate(records):
        types = {name: _type_of(value) for name, value in first.items()}
        schema = pa.schema(types, {"llmbatch": about} if about else None)
        groups = _groups(islice(chain([first], records), file_rows))
        path = folder / f"train-{number:06}.parquet"
        with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for group in islice(groups, None if file_rows else _GROUPS_IN_FILE):
                columns = [_column([row[name] for row in group], types[name]) for name in types]
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _groups(records: Iterable[Row]) -> Iterator[list[Row]]:
    """It never reads past the group that it yields, so the caller may stop after any."""
    group, size = [], 0
    for record in records:
        group.append(record)
        size += sum(map(_bytes_of, record.values()))
        if size >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _bytes_of(value: object) -> int:
    own = len(value) if isinstance(value, str) else getattr(value, "nbytes", 0)
    return own + _VALUE_OVERHEAD_BYTES


def _type_of(value: object) -> pa.DataType:
    if isinstance(value, np.ndarray):
        lists = pa.list_(pa.from_numpy_dtype(value.dtype))
        return lists if value.ndim == 1 else pa.list_(lists)
    return pa.int64() if isinstance(value, int) else pa.string()


def _column(values: Sequence[Any], kind: pa.DataType) -> pa.Array:
    if not pa.types.is_list(kind):
        return pa.array(values, kind)
    joined = np.concatenate(values)
    items = pa.array(joined.ravel())
    if joined.ndim == 2:
        items = pa.ListArray.from_arrays(np.arange(len(joined) + 1) * joined.shape[1], items)
    return pa.ListArray.from_arrays(np.cumsum([0, *map(len, values)]), items)
