"""One output folder: its manifest, its parts, and the shape of what they store."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ._errors import DataError
from ._manifest import Manifest, check_manifest
from ._part import COUNTS, Part, open_part, part_name, read_counts
from ._paths import path_kind

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Column:
    """A member of `targets/`. `shape` is that of one target."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Folder:
    """`columns` is empty if no part exists yet."""

    path: Path
    manifest: Manifest
    parts: list[Part]
    columns: dict[str, Column]
    kd_temperatures: tuple[float, ...]


def open_folder(path: Path, allow_unfinished: bool) -> Folder:
    """Of a finished folder it opens the first part, and any that is said to have no rows."""
    manifest = _read_manifest(path)
    parts = _list_parts(path, manifest, allow_unfinished)
    for part in parts[1:]:
        if part.rows == 0:  # nothing else would ever look at it
            with open_part(part.path, part.job_id) as file:
                part.check_attributes(file)
    if not parts:
        return Folder(path, manifest, parts, {}, ())
    with open_part(parts[0].path, parts[0].job_id) as file:
        parts[0].check_attributes(file)
        # Not by items(), which gives None for a member that cannot be read.
        datasets = {name: file["targets"][name] for name in file["targets"]}
        columns = {name: Column(d.dtype, d.shape[1:]) for name, d in datasets.items()}
        # By way of text, so that a float32's 0.7 is 0.7.
        temperatures = tuple(float(str(value)) for value in file.attrs["kd_temperatures"])
    return Folder(path, manifest, parts, columns, temperatures)


@contextmanager
def _checking(path: Path) -> Iterator[None]:
    """A member that is wrong, missing or of another type is a DataError that names the file."""
    try:
        yield
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{path} is damaged: {error}") from error
    except (LookupError, TypeError, AttributeError) as error:
        raise DataError(f"{path} is damaged: {error!r}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise DataError(f"{path} is damaged: {error}") from error
    if not isinstance(content, dict) or content.get("format") != "llmbatch":
        raise DataError(f"{path} was not written by llmbatch")
    if content.get("format_version") != FORMAT_VERSION:
        raise DataError(
            f"{path} has format_version {content.get('format_version')!r}, and this package "
            f"knows only {FORMAT_VERSION}; install a later llmbatch"
        )
    return content


def _read_manifest(folder: Path) -> Manifest:
    if (kind := path_kind(folder)) != "folder":
        cause = "it does not exist" if kind == "absent" else "it is a file"
        raise DataError(f"{folder} is not an output folder: {cause}")
    path = folder / "manifest.json"
    if path_kind(path) == "absent":
        raise DataError(f"{folder} is not an output folder: it has no manifest.json")
    manifest = _read_json(path)
    with _checking(path):
        check_manifest(manifest)
    return manifest


def _list_parts(path: Path, manifest: Manifest, allow_unfinished: bool) -> list[Part]:
    job_id, edges = manifest["job_id"], manifest["parts"]
    try:
        names = {entry.name for entry in path.iterdir()}
    except OSError as error:
        raise DataError(f"cannot list {path}: {error.strerror}") from error
    present = [number for number in range(len(edges)) if part_name(number) in names]
    if not allow_unfinished and (len(present) < len(edges) or "_SUCCESS" not in names):
        raise DataError(
            f"{path} is unfinished: it has {len(present):,} of {len(edges):,} parts"
            f"{'' if '_SUCCESS' in names else ' and no _SUCCESS'}; run the job's command again, "
            "or pass allow_unfinished=True to read what is there"
        )
    if "_SUCCESS" in names:
        stated = _read_success(path / "_SUCCESS", manifest)
        counts = [stated[number] for number in present]
    else:
        counts = [_count_part(path / part_name(number), job_id) for number in present]
    with _checking(path / "manifest.json"):
        return [
            Part(
                path,
                job_id,
                manifest["vocab_size"],
                number,
                edges[number]["record_start"],
                edges[number]["record_end"],
                *(count[name] for name in COUNTS),
            )
            for number, count in zip(present, counts, strict=True)
        ]


def _read_success(path: Path, manifest: Manifest) -> list[dict[str, int]]:
    """Each part's counts. They must add up here, and each meets its part when that is read."""
    success = _read_json(path)
    with _checking(path):
        if success["job_id"] != manifest["job_id"]:
            raise DataError(f"{path} is of another job than the manifest")
        counts: list[dict[str, int]] = success["parts"]
        records = [part["record_end"] - part["record_start"] for part in manifest["parts"]]
        if [count["records"] for count in counts] != records:
            raise ValueError("its parts do not have the records that manifest.json gives them")
        for name in ("records", *COUNTS):
            values = [count[name] for count in counts]
            if any(type(value) is not int or value < 0 for value in values):
                raise ValueError(f'a part\'s "{name}" is no count')
            if sum(values) != success[name]:
                raise ValueError(f"its parts have {sum(values)} {name}, not {success[name]!r}")
    return counts


def _count_part(path: Path, job_id: str) -> dict[str, int]:
    with open_part(path, job_id) as file:
        return read_counts(file)
