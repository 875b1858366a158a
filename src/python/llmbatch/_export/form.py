"""What all forms of export have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

from .._best_entries import stored_entries
from .._dataset import Dataset
from .._errors import DataError
from .._part import Row

# Arrow's lists have offsets of 32 bits, and a row shares its group with others.
_MOST_VALUES = 1 << 30


@dataclass(frozen=True)
class Settings:
    """The options of those names; None where one was not given."""

    logprobs: int | None
    max_length: int | None
    file_rows: int | None
    kd_temperature: float | None
    skip_unfit: bool
    model: Path | None = None


class Form(ABC):
    """Making one raises DataError if the settings do not suit it or the rows."""

    name: ClassVar[str]
    is_parquet: ClassVar[bool] = False
    options: ClassVar[tuple[str, ...]] = ("logprobs",)

    def __init__(self, rows: Dataset, settings: Settings) -> None:
        for option in ("logprobs", "kd_temperature", "model"):
            if getattr(settings, option) and option not in self.options:
                flag = "--" + option.replace("_", "-")
                raise DataError(f"{flag} has no meaning for --format {self.name}")
        if self.is_parquet and not find_spec("pyarrow"):
            raise DataError(f"--format {self.name} needs pyarrow: install the `export` extra")
        stored = max(map(stored_entries, rows.manifests))
        self.settings, self.entries = settings, settings.logprobs or stored
        if self.entries > stored:
            raise DataError(f"--logprobs is {self.entries}, but only {stored} entries are stored")

    def objection(self, details: Row) -> str | None:
        """Why the row does not fit, as words that follow "3 rows"."""
        limit = self.settings.max_length
        if limit and details["token_count"] > limit:
            return f"of more than {limit:,} tokens"
        if self.is_parquet and details["token_count"] * self.entries > _MOST_VALUES:
            return "too large for Parquet without a lower --logprobs"
        return None

    @abstractmethod
    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        """Fills the folder with rows that fit, and returns what their user has to know.

        `longest` is the most tokens in any of them.
        """
