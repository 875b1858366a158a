"""Writes a Dataset in a form that other programs read."""

from collections import Counter
from pathlib import Path

import numpy as np

from .._dataset import Dataset
from .._errors import DataError
from .._part import Row
from .._paths import path_kind
from .._publish import published
from .._wording import counted
from .form import Form, Settings
from .plain import Chat, Parquet
from .trainers import Axolotl, DistillKit, NemoAligner

__all__ = ["FORMS", "Export", "Settings"]

FORMS: dict[str, type[Form]] = {
    form.name: form for form in (Parquet, DistillKit, NemoAligner, Axolotl, Chat)
}


class Export:
    """Making one checks every row and raises DataError, so a refusal comes before any writing."""

    def __init__(
        self, rows: Dataset, form: type[Form], settings: Settings, destination: Path
    ) -> None:
        if path_kind(destination) != "absent":
            raise DataError(f"{destination} exists already; remove it, or name another with -o")
        if not len(rows):
            raise DataError("there are no rows to export")
        self._form, self._destination = form(rows, settings), destination
        self._unfit: Counter[str] = Counter()
        self._first_unfit: dict[str, str] = {}
        self._longest = self._targets = 0

        fits = np.fromiter(map(self._admit, rows.details()), bool, len(rows))
        causes = "; ".join(self._causes())
        if not fits.any():
            raise DataError(f"no row fits --format {form.name}: {causes}")
        if causes and not settings.skip_unfit:
            raise DataError(
                f"not all rows fit --format {form.name}: {causes}. --skip-unfit leaves those out"
            )
        self._rows = rows.select(fits) if causes else rows

    def write(self) -> list[str]:
        with published(self._destination) as draft:
            draft.mkdir()
            advice = self._form.write(self._rows, self._longest, draft)
            sizes = [file.stat().st_size for file in draft.iterdir()]
        return [
            *(f"left out {cause}" for cause in self._causes()),
            f"wrote {counted(len(self._rows), 'row')} with {counted(self._targets, 'target')} to "
            f"{self._destination} ({counted(len(sizes), 'file')}, {sum(sizes) / 2**20:,.1f} MiB)",
            *advice,
        ]

    def _admit(self, details: Row) -> bool:
        if cause := self._form.objection(details):
            self._unfit[cause] += 1
            self._first_unfit.setdefault(cause, f"{details['file']}:{details['line']}")
            return False
        self._longest = max(self._longest, details["token_count"])
        self._targets += details["target_count"]
        return True

    def _causes(self) -> list[str]:
        return [
            f"{counted(count, 'row')} {cause} (the first from {self._first_unfit[cause]})"
            for cause, count in self._unfit.most_common()
        ]
