"""Whether token ids mean the same in two places."""

from ._errors import DataError
from ._folder import Folder


def _meaning_of_ids(folder: Folder) -> object:
    tokenizer = folder.manifest["tokenizer"]
    if tokenizer is None:
        return folder.manifest["vocab_size"], folder.manifest["model"].get("config")
    return tokenizer["files"]


def check_same_tokenizer(first: Folder, other: Folder) -> None:
    if _meaning_of_ids(first) != _meaning_of_ids(other):
        raise DataError(f"cannot join {first.path} and {other.path}: their tokenizers differ")
