"""Dataset: the rows of output folders, or a subset of them."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, SupportsIndex

import numpy as np

from ._errors import DataError
from ._folder import open_folder
from ._kept import kept_numbers
from ._part import Integers, Row
from ._replaced import current_numbers
from ._table import Table
from ._vocabulary import Tokenizer, check_student

if TYPE_CHECKING:
    import datasets  # type: ignore[import-untyped]

    from ._stream import Stream

StrPath = str | os.PathLike[str]

_READ_AHEAD_BYTES = 32 << 20
_ROWS_AT_ONCE = 1 << 16


class Dataset:
    """The rows of one output folder or of several, by folder, record and sample.

    A row is a dict. It has `input_ids` and the members of the format's `targets/` as NumPy arrays,
    and the numbers `record`, `sample`, `prompt_length` and `vocab_size`. With `log_normalizer`
    come its `kd_temperatures`.

    A row that was cut is left out if another of the folders made it again, under `--after`.

    A Dataset never changes and keeps no file open, so threads and processes may share it.
    """

    def __init__(
        self, folders: StrPath | Iterable[StrPath], *, allow_unfinished: bool = False
    ) -> None:
        given = [folders] if isinstance(folders, str | os.PathLike) else list(folders)
        if not given:
            raise DataError("the list of folders is empty")
        paths = [Path(folder).expanduser().resolve() for folder in given]
        self._table = Table([open_folder(path, allow_unfinished) for path in paths])
        self._columns = ("input_ids", *self._table.columns)
        self._subset = current_numbers(self._table)  # the table's numbers of our rows; None for all

    @property
    def folders(self) -> list[Path]:
        return [folder.path for folder in self._table.folders]

    @property
    def manifests(self) -> list[dict[str, Any]]:
        """Each folder's manifest.json."""
        return [folder.manifest for folder in self._table.folders]

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of a row's arrays."""
        return self._columns

    @property
    def kd_temperatures(self) -> tuple[float, ...]:
        """The temperatures of `log_normalizer`."""
        return self._table.kd_temperatures

    def __repr__(self) -> str:
        first, *others = self.folders
        more = f" and {len(others):,} more" if others else ""
        return f"<llmbatch.Dataset of {len(self):,} rows from {first}{more}>"

    def __len__(self) -> int:
        return len(self._table if self._subset is None else self._subset)

    def __getitem__(self, index: SupportsIndex) -> Row:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        """DataLoader reads a batch through this, which decodes a shared chunk once."""
        return self._table.read(self._numbers(indices), self._columns)

    def __iter__(self) -> Iterator[Row]:
        row_bytes = self._table.row_bytes(self._columns)
        for numbers in self._stretches():
            group = np.cumsum(row_bytes[self._table.part_of(numbers)]) // _READ_AHEAD_BYTES
            for some in np.split(numbers, np.flatnonzero(np.diff(group)) + 1):
                yield from self._table.read(some, self._columns)

    def details(self) -> Iterator[Row]:
        """Each row's line of `rows/json`, in our order, without reading tokens or distributions.

        It gains `job_id`, `record`, `sample`, `prompt_length`, `token_count` and `target_count`.
        """
        for numbers in self._stretches():
            order = np.argsort(numbers)
            runs = self._table.runs(numbers[order])
            if np.all(np.diff(numbers) > 0):
                for part, own in runs:
                    yield from part.details(own)
            else:
                found = [details for part, own in runs for details in part.details(own)]
                yield from (found[i] for i in np.argsort(order))

    def rejects(self) -> Iterator[Row]:
        """The folders' rejects, also in a subset: `job_id`, `record`, `file`, `line`, `reason`."""
        for part in self._table.parts:
            yield from part.read_rejects()

    def select(self, indices: Iterable[int]) -> "Dataset":
        """The rows at `indices`, in that order; or those where a mask of booleans is true."""
        chosen = np.asarray(indices if isinstance(indices, np.ndarray) else list(indices))
        if chosen.dtype == bool:
            if chosen.shape != (len(self),):
                raise IndexError(f"a mask of shape {chosen.shape} for {len(self):,} rows")
            chosen = np.flatnonzero(chosen)
        return self._with_rows(self._numbers(chosen))

    def filter(self, predicate: Callable[[Row], object]) -> "Dataset":
        """The rows whose `details` satisfy `predicate`."""
        return self.select(np.fromiter((bool(predicate(row)) for row in self.details()), bool))

    def keep(self, path: StrPath) -> "Dataset":
        """The rows that a JSON Lines file names, in our order.

        A line has `record`, and `job_id` if folders are joined. Without `sample` it names all of
        the record's rows. Other keys are ignored, so a line of `details` will do.
        """
        kept = kept_numbers(self._table, Path(path).expanduser())
        return self._with_rows(
            kept if self._subset is None else self._subset[np.isin(self._subset, kept)]
        )

    def select_columns(self, names: str | Iterable[str]) -> "Dataset":
        """The same rows with only these arrays. The others are not read."""
        columns = (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
        if unknown := [name for name in columns if name not in self._columns]:
            raise DataError(f"no column {unknown[0]!r}; there are {', '.join(self._columns)}")
        narrowed = copy.copy(self)
        narrowed._columns = columns
        return narrowed

    def stream(
        self, *, seed: int = 0, rank: int = 0, world_size: int = 1, buffer_bytes: int = 256 << 20
    ) -> "Stream":
        """One rank's share of the rows, shuffled. Each reader holds about `buffer_bytes` of them.

        Every rank gets as many as every other. To that end fewer than `world_size` rows come twice
        in an epoch, and none is left out.
        """
        from ._stream import Stream

        return Stream(
            self._table,
            self._subset,
            self._columns,
            seed=seed,
            rank=rank,
            world_size=world_size,
            buffer_bytes=buffer_bytes,
        )

    def as_hf_dataset(self) -> "datasets.Dataset":
        """These rows as a `datasets.Dataset`, the only kind that TRL's trainers accept.

        Nothing is copied: its table has the rows' indices, and its transform reads them.
        Columns that `map` or `add_column` puts in the table join the rows, or replace their own.

        A Dataset is not itself one, since Transformers' Trainer would then look for its columns in
        that table, and `shuffle` would call our `select` with arguments of its own.
        """
        import datasets

        indices = datasets.Dataset.from_dict({"llmbatch_index": np.arange(len(self))})
        return indices.with_transform(self._columns_at)

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises DataError unless it has each of the teacher's tokens, at the same id."""
        check_student(self._table.folders[0], tokenizer)

    def _columns_at(self, table: dict[str, list[Any]]) -> dict[str, list[Any]]:
        added = dict(table)
        rows = self.__getitems__(added.pop("llmbatch_index", []))
        return {name: [row[name] for row in rows] for name in (rows[0] if rows else ())} | added

    def _with_rows(self, numbers: Integers) -> "Dataset":
        subset = copy.copy(self)
        subset._subset = numbers
        return subset

    def _numbers(self, indices: Sequence[int] | Integers) -> Integers:
        chosen = np.asarray(indices)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise TypeError("indices must be a flat list of integers")
        if (outside := chosen[(chosen < -len(self)) | (chosen >= len(self))]).size:
            raise IndexError(f"no row {outside[0]} among {len(self):,}")
        positions: Integers = chosen.astype(np.int64) % max(len(self), 1)
        return positions if self._subset is None else self._subset[positions]

    def _stretches(self) -> Iterator[Integers]:
        """The table's numbers of all our rows, a bounded amount at a time."""
        for first in range(0, len(self), _ROWS_AT_ONCE):
            yield self._numbers(np.arange(first, min(first + _ROWS_AT_ONCE, len(self))))
