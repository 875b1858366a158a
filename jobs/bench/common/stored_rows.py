"""A job's rows as its parts hold them, full distributions included."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import hdf5plugin  # noqa: F401
import numpy as np


def rows(folder: Path) -> Iterator[dict[str, Any]]:
    """By record and sample: a row's tokens, its JSON, and its slice of each of targets/."""
    for path in sorted(folder.glob("part-*.h5")):
        with h5py.File(path) as part:
            lines = part["rows/json"][:].tobytes().splitlines()
            for r in np.lexsort((part["rows/sample"][:], part["rows/record"][:])):
                own = slice(*part["rows/target_start"][r : r + 2])
                yield {name: values[own] for name, values in part["targets"].items()} | {
                    "tokens": part["tokens/id"][slice(*part["rows/token_start"][r : r + 2])],
                    "json": json.loads(lines[r]),
                }
