"""Records as files of JSON Lines."""

import json
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

import numpy as np

from .._part import Row

# Python's str.splitlines, among others, takes these for the ends of lines.
_LINE_BREAKS = {"\x85": "\\u0085", "\u2028": "\\u2028", "\u2029": "\\u2029"}


def json_text(value: object) -> str:
    text = json.dumps(
        value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=np.ndarray.tolist
    )
    for character, escape in _LINE_BREAKS.items():
        text = text.replace(character, escape)
    return text


def write_json_lines(
    records: Iterable[Row], folder: Path, name: str, file_rows: int | None
) -> None:
    """`name` is formatted with each file's number. Without `file_rows` there is one file."""
    records = iter(records)
    for number, first in enumerate(records):
        with (folder / name.format(number)).open("w", encoding="utf-8") as file:
            for record in islice(chain([first], records), file_rows):
                print(json_text(record), file=file)
