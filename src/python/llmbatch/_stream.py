"""Stream: one rank's share of shuffled epochs, which can stop and resume at any row."""

import copy
import hashlib
import json
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from ._errors import DataError
from ._order import EpochOrder
from ._part import Integers, Row
from ._table import Table

try:
    import torch
except ModuleNotFoundError:
    _HAS_TORCH = False
else:
    _HAS_TORCH = True

_EPOCH, _READ_UNSEEN = range(2)


@dataclass(frozen=True)
class _Place:
    """How far a rank is in an epoch.

    Its rows are split into one lane for each worker, and batches come from the lanes in turn, as a
    DataLoader asks for them. So the number of batches says how far each lane is.
    """

    epoch: int = 0
    batches: int = 0
    batch_size: int = 1
    lanes: int = 1

    def rows_of_lane(self, lane: int, rows: int) -> int:
        """How many of the rank's first `rows` come from the lane."""
        rounds, rest = divmod(rows, self.batch_size * self.lanes)
        return rounds * self.batch_size + min(
            max(rest - lane * self.batch_size, 0), self.batch_size
        )


class Stream:
    """An iterable of rows, and a PyTorch IterableDataset. `Dataset.stream` makes one."""

    def __init__(
        self,
        table: Table,
        subset: Integers | None,
        columns: Sequence[str],
        *,
        seed: int,
        rank: int,
        world_size: int,
        buffer_bytes: int,
    ) -> None:
        seed, rank, world_size = map(operator.index, (seed, rank, world_size))
        if not 0 <= rank < world_size:
            raise ValueError(
                f"rank is {rank}, and must be from 0 and below world_size, {world_size}"
            )
        if seed < 0 or buffer_bytes < 1:
            raise ValueError("seed must be at least 0, and buffer_bytes at least 1")
        self._table, self._columns, self._rank = table, columns, rank
        self._subset = None if subset is None else np.sort(subset)
        self._settings = {"seed": seed, "world_size": world_size, "buffer_bytes": int(buffer_bytes)}
        self._data = _fingerprint(table, self._subset, columns)
        self._place = _Place()
        self._loaded_in: int | None = None  # the process whose next pass resumes at _place
        self._batch_size: int | None = None  # set in the copy that batches() gives its workers
        self._shared = _share([0, 0])  # with the workers, which may outlive an epoch

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _shared=_share(state["_shared"]))

    def __len__(self) -> int:
        """The rows of one whole epoch on this rank, and on every other."""
        rows = len(self._table if self._subset is None else self._subset)
        return -(-rows // self._settings["world_size"])

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. A loaded state holds if it is of this epoch."""
        if epoch < 0:
            raise ValueError(f"epoch is {epoch}, and must be at least 0")
        if epoch != self.epoch:
            self._move_to(_Place(epoch), None)

    def __iter__(self) -> Iterator[Row]:
        worker = torch.utils.data.get_worker_info() if _HAS_TORCH else None
        number, lanes = (worker.id, worker.num_workers) if worker else (0, 1)
        if self._batch_size is not None:
            return self._lane(self._place, (self._place.batches + number) % lanes)
        start = self._begin(1, lanes)
        if worker:
            self._shared[_READ_UNSEEN] = 1
        return self._counted(start, number)

    def batches(self, batch_size: int, *, num_workers: int = 0, **options: Any) -> Iterator[Any]:
        """One pass through a DataLoader with these options, which `state_dict` follows exactly.

        `collate_fn` is `collate` unless given.
        """
        from ._collate import collate

        if not options.get("in_order", True):
            raise ValueError("with in_order=False the stream could not tell what has been read")
        source: Any = copy.copy(self)
        options.setdefault("collate_fn", collate)
        # Else the loader would seed its workers from the global generator, and shift a resumed run.
        seed = hash((self._settings["seed"], self.epoch, self._rank))
        options.setdefault("generator", torch.Generator().manual_seed(seed))
        loader = torch.utils.data.DataLoader(source, batch_size, num_workers=num_workers, **options)
        start = self._begin(batch_size, max(num_workers, 1))
        source._place, source._batch_size = start, batch_size
        self._shared[_READ_UNSEEN] = 0
        return self._followed(loader, start)

    def state_dict(self) -> dict[str, Any]:
        """Numbers and strings. Ranks that are in step have the same, so one's serves for all."""
        in_worker = _HAS_TORCH and torch.utils.data.get_worker_info()
        if self._shared[_READ_UNSEEN] and not in_worker:
            raise RuntimeError(
                "the stream cannot tell how much of its workers' rows a DataLoader has handed "
                "out; read it through stream.batches(), or use torchdata's StatefulDataLoader"
            )
        place = self._place if self._place.epoch == self.epoch else _Place(self.epoch)
        return {"data": self._data} | self._settings | asdict(place)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on after the last row that was handed out before `state_dict`."""
        if state["data"] != self._data:
            raise DataError("the state is of a stream of other folders, parts, rows or columns")
        for name, value in self._settings.items():
            if state[name] != value:
                raise ValueError(f"{name} is {value}, and was {state[name]} for the saved state")
        self._move_to(_Place(**{f.name: int(state[f.name]) for f in fields(_Place)}), os.getpid())

    def _move_to(self, place: _Place, loaded_in: int | None) -> None:
        self._place, self._loaded_in = place, loaded_in
        self._shared[_EPOCH], self._shared[_READ_UNSEEN] = place.epoch, 0

    def _begin(self, batch_size: int, lanes: int) -> _Place:
        """Where a new pass starts."""
        start, saved = _Place(self.epoch, 0, batch_size, lanes), self._place
        if self._loaded_in is not None and saved.epoch == self.epoch and saved.batches > 0:
            if self._loaded_in != os.getpid():
                raise RuntimeError("to resume with workers, read through stream.batches()")
            if saved.batches * saved.batch_size >= len(self):
                start = replace(start, batches=-(-len(self) // batch_size))
            elif (saved.batch_size, saved.lanes) == (batch_size, lanes):
                start = saved
            else:
                raise ValueError(
                    f"the state is from the middle of an epoch with batch size {saved.batch_size} "
                    f"and {saved.lanes} readers, not {batch_size} and {lanes}; "
                    "keep batch_size and num_workers until that epoch ends"
                )
        self._place, self._loaded_in = start, None
        return start

    def _counted(self, start: _Place, lane: int) -> Iterator[Row]:
        """A worker counts whole rounds, so that its own state resumes its own lane."""
        for count, row in enumerate(self._lane(start, lane), 1):
            self._place = replace(start, batches=start.batches + count * start.lanes)
            yield row

    def _followed(self, loader: Any, start: _Place) -> Iterator[Any]:
        for count, batch in enumerate(loader, 1):
            self._place = replace(start, batches=start.batches + count)
            yield batch

    def _lane(self, start: _Place, lane: int) -> Iterator[Row]:
        row_bytes = self._table.row_bytes(self._columns)
        order = EpochOrder(
            self._table, self._subset, row_bytes, epoch=start.epoch, **self._settings
        )
        counts = [start.rows_of_lane(each, len(self)) for each in range(lane + 1)]
        first = self._rank * len(self) + sum(counts[:-1])
        skip = start.rows_of_lane(lane, start.batches * start.batch_size)
        for numbers in order.windows(first, counts[-1], skip):
            rows = self._table.read(numbers, self._columns)[::-1]
            while rows:  # a row's memory is free as soon as the caller is done with it
                yield rows.pop()


def _fingerprint(table: Table, subset: Integers | None, columns: Sequence[str]) -> str:
    """Of all in the data that decides the order. Paths do not."""
    parts = [(part.job_id, part.number, part.rows) for part in table.parts]
    digest = hashlib.sha256(json.dumps([parts, table.row_bytes(columns).tolist()]).encode())
    if subset is not None:
        digest.update(subset.tobytes())
    return digest.hexdigest()[:32]


def _share(numbers: Any) -> Any:
    return torch.as_tensor(numbers).share_memory_() if _HAS_TORCH else numbers


if _HAS_TORCH:
    torch.utils.data.IterableDataset.register(Stream)
