"""One output folder: its manifest, its parts, and the shape of what they store."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ._errors import DataError
from ._part import Part, open_part, part_name

FORMAT_VERSION = 1
_COUNTS = ("rows", "tokens", "targets", "rejects")


@dataclass(frozen=True)
class Column:
    """A member of `targets/`. `shape` is that of one target."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Folder:
    """`columns` is empty if no part exists yet."""

    path: Path
    manifest: dict[str, Any]
    parts: list[Part]
    columns: dict[str, Column]
    kd_temperatures: tuple[float, ...]


def open_folder(path: Path, allow_unfinished: bool) -> Folder:
    """Of a finished folder it opens one part, however many there are."""
    manifest = _read_manifest(path)
    try:
        parts = _list_parts(path, manifest, allow_unfinished)
    except (KeyError, IndexError, TypeError) as error:
        raise DataError(f"{path}: manifest.json or _SUCCESS is damaged: {error!r}") from error
    if not parts:
        return Folder(path, manifest, parts, {}, ())
    with open_part(parts[0].path, parts[0].job_id) as file:
        columns = {name: Column(d.dtype, d.shape[1:]) for name, d in file["targets"].items()}
        # By way of text, so that a float32's 0.7 is 0.7.
        temperatures = tuple(float(str(value)) for value in file.attrs["kd_temperatures"])
    return Folder(path, manifest, parts, columns, temperatures)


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


def _read_manifest(path: Path) -> dict[str, Any]:
    if not path.is_dir():
        cause = "it is a file" if path.exists() else "it does not exist"
        raise DataError(f"{path} is not an output folder: {cause}")
    if not (path / "manifest.json").exists():
        raise DataError(f"{path} is not an output folder: it has no manifest.json")
    return _read_json(path / "manifest.json")


def _list_parts(path: Path, manifest: dict[str, Any], allow_unfinished: bool) -> list[Part]:
    job_id, edges = manifest["job_id"], manifest["parts"]
    names = {entry.name for entry in path.iterdir()}
    present = [number for number in range(len(edges)) if part_name(number) in names]
    if not allow_unfinished and (len(present) < len(edges) or "_SUCCESS" not in names):
        raise DataError(
            f"{path} is unfinished: it has {len(present):,} of {len(edges):,} parts"
            f"{'' if '_SUCCESS' in names else ' and no _SUCCESS'}; run the job's command again, "
            "or pass allow_unfinished=True to read what is there"
        )
    if "_SUCCESS" in names:
        success = _read_json(path / "_SUCCESS")
        if success["job_id"] != job_id:
            raise DataError(f"{path / '_SUCCESS'} is of another job than the manifest")
        counts = [success["parts"][number] for number in present]
    else:
        counts = [_read_counts(path / part_name(number), job_id) for number in present]
    return [
        Part(
            path,
            job_id,
            manifest["vocab_size"],
            number,
            edges[number]["record_start"],
            edges[number]["record_end"],
            *(count[name] for name in _COUNTS),
        )
        for number, count in zip(present, counts, strict=True)
    ]


def _read_counts(path: Path, job_id: str) -> dict[str, int]:
    with open_part(path, job_id) as file:
        return {name: int(file.attrs[f"{name.removesuffix('s')}_count"]) for name in _COUNTS}
