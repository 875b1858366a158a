"""Questions to the file system whose failure is no answer. Path.exists() may take one for "no"."""

import stat
from pathlib import Path
from typing import Literal

from ._errors import DataError


def path_kind(path: Path) -> Literal["absent", "folder", "file", "other"]:
    """A link that leads nowhere is a DataError, like any failure but the path's absence."""
    try:
        try:
            mode = path.lstat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return "absent"
        if stat.S_ISLNK(mode):
            mode = path.stat().st_mode
    except OSError as error:
        raise DataError(f"cannot examine {path}: {error.strerror}") from error
    return "folder" if stat.S_ISDIR(mode) else "file" if stat.S_ISREG(mode) else "other"
