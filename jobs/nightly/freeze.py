"""Copies what is new in an inbox into a numbered run, whose input then cannot change.

The runs' files.json say what has been taken. A run appears by one rename, which fails if another
process has used its number. So no two runs take the same bytes, though nothing is locked.
"""

import hashlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

SETTLE_SECONDS = 600  # a file that was written to more recently may not be whole
BLOCK = 1 << 20
DATASET_NOTES = {"README.md", "dataset_info.json", "dataset_dict.json"}


class Taken(NamedTuple):
    name: str
    stamp: list[int]  # while it stays the same, the file is not read again
    size: int
    sha256: str
    copy: str | None  # of the bytes that were new, if any


def stamp(path: Path) -> list[int]:
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def is_settled(path: Path) -> bool:
    return time.time() - path.stat().st_mtime >= SETTLE_SECONDS


def plan(job: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    words = ["llmbatch", "plan", f"--config={job}", *arguments]
    return subprocess.run(words, capture_output=True, text=True, errors="replace")


def is_dataset(folder: Path, names: list[str]) -> bool:
    tables = (path for path in folder.rglob("*") if path.suffix in (".parquet", ".arrow"))
    return not DATASET_NOTES.isdisjoint(names) and any(tables)


def dataset_files(folder: Path, job: Path) -> list[Path]:
    """Those that a job on the folder would read, once all of it has arrived."""
    if not all(is_settled(path) for path in folder.rglob("*") if path.is_file()):
        print(f"{folder.name!r}: left for the next run, as it may still be written to")
        return []
    planned = plan(job, "--json", "--limit=1000", str(folder.absolute()))
    if planned.returncode != 0:
        raise ValueError(f"its plan failed:\n{planned.stderr.strip()}")
    paths = map(Path, json.loads(planned.stdout)["inputs"])
    return [folder / path.relative_to(folder.absolute()) for path in paths]


def inbox_files(inbox: Path, job: Path, complain: Callable[[object], None]) -> Iterator[Path]:
    for folder, folders, names in os.walk(inbox, onerror=complain, followlinks=True):
        if Path(folder) != inbox and is_dataset(Path(folder), names):
            folders.clear()
            try:
                yield from dataset_files(Path(folder), job)
            except (OSError, ValueError) as error:
                complain(f"{os.path.relpath(folder, inbox)!r} was left out: {error}")
            continue
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and not name.endswith((".tmp", ".part")):
                yield Path(folder, name)


def read(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        yield from (file.read(min(BLOCK, end - at)) for at in range(start, end, BLOCK))


def write(path: Path, blocks: Iterable[bytes]) -> None:
    with path.open("wb") as file:
        file.writelines(blocks)
        file.flush()
        os.fsync(file.fileno())


def prefix_hashes(path: Path, sizes: set[int]) -> dict[int, str]:
    digest, start, hashes = hashlib.sha256(), 0, {}
    for end in sorted(sizes):
        for block in read(path, start, end):
            digest.update(block)
        start, hashes[end] = end, digest.hexdigest()
    return hashes


def take(path: Path, name: str, history: list[Taken], run: Path) -> Taken:
    """Copies and plans the part of a file that no run has had, under this name or another."""
    if not path.is_file():
        raise ValueError("it is not a regular file")
    before = stamp(path)
    size = before[0]
    hashes = prefix_hashes(path, {size} | {old.size for old in history if old.size < size})
    if any(old.name == name and hashes.get(old.size) != old.sha256 for old in history):
        raise ValueError("it was rewritten after it was taken. Give new records a new file")
    start, source = max(
        ((old.size, old.name) for old in history if hashes.get(old.size) == old.sha256),
        default=(0, name),
    )
    if start and source != name:
        print(f"{name!r}: skipping {start} of {size} bytes, which were taken as {source!r}")
    if start == size:
        return Taken(name, before, size, hashes[size], None)
    copy = f"inputs/{hashes[size][:12]}-" + re.sub(r"[^\w.-]", "_", name)[-60:]
    write(run / copy, read(path, start, size))
    planned = plan(run / "job.json", f"{run}/{copy}")
    said = (planned.stdout + planned.stderr).strip()
    if planned.returncode != 0 or stamp(path) != before:
        (run / copy).unlink()
        raise ValueError(
            f"its plan failed:\n{said}" if planned.returncode else "it is being written"
        )
    print(f"{name!r}: taking {size - start} new bytes")
    with (run / "plan.txt").open("a") as plans:
        print(copy, said, sep="\n", file=plans)
    return Taken(name, before, size, hashes[size], copy)


def freeze(inbox: Path, runs: Path, job: Path, complain: Callable[[object], None]) -> None:
    earlier = sorted(runs.glob("[0-9]*"))
    history = [Taken(**x) for run in earlier for x in json.loads((run / "files.json").read_text())]
    stamps, known = {old.name: old.stamp for old in history}, len(history)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=runs) as scratch:
        draft = Path(scratch, "run")
        (draft / "inputs").mkdir(parents=True)
        write(draft / "job.json", [job.read_bytes()])
        for path in inbox_files(inbox, job, complain):
            name = str(path.relative_to(inbox))
            try:
                if stamp(path) == stamps.get(name):
                    continue
                if not is_settled(path):
                    print(f"{name!r}: left for the next run, as it may still be written to")
                else:
                    history.append(take(path, name, history, draft))
            except (OSError, ValueError) as error:
                complain(f"{name!r} was left out: {error}")
        run = runs / f"{int(earlier[-1].name) + 1 if earlier else 1:06}"
        copies = [os.fsencode(f"{run}/{new.copy}\n") for new in history[known:] if new.copy]
        if not copies:
            return
        write(draft / "inputs.txt", copies)
        listing = json.dumps([new._asdict() for new in history[known:]], indent=1)
        write(draft / "files.json", [listing.encode()])
        try:
            draft.rename(run)
        except OSError:
            if not run.exists():
                raise
            print(f"another process made run {run.name} first; what it lacks goes into the next")
