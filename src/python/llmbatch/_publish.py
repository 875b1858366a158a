"""Results that appear whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ._paths import path_kind


@contextmanager
def published(destination: Path) -> Iterator[Path]:
    """A path at which to make a file or a folder, which is then synced and renamed.

    A file replaces a file. A folder replaces nothing but an empty folder.
    """
    parent = destination.parent
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".llmbatch-", suffix=".draft", dir=parent) as scratch:
        # One level down, because the scratch folder is for its owner alone.
        draft = Path(scratch, "draft")
        yield draft
        for path in (*draft.iterdir(), draft) if path_kind(draft) == "folder" else (draft,):
            _sync(path)
        draft.rename(destination)
    _sync(parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
