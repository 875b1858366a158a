"""Whether token ids mean the same in two places, by the manifest's `tokenizer.vocabulary`."""

from collections.abc import Mapping
from typing import Protocol

from ._errors import DataError
from ._folder import Folder

_FNV_OFFSET, _FNV_PRIME, _MASK = 0xCBF29CE484222325, 0x100000001B3, 2**64 - 1


class Tokenizer(Protocol):
    """One of Transformers', or of the tokenizers library."""

    def get_vocab(self) -> Mapping[str, int]: ...


def vocabulary_hash(vocabulary: Mapping[str, int], size: int) -> str:
    """Of the tokens below `size`, as docs/output.md defines it."""
    total = 0
    for spelling, token in vocabulary.items():
        if token < size:
            value = _FNV_OFFSET
            for byte in token.to_bytes(4, "little") + spelling.encode():
                value = (value ^ byte) * _FNV_PRIME & _MASK
            total += value ^ value >> 32
    return f"{total & _MASK:016x}"


def misfit(tokenizer: Tokenizer, teacher_size: int, teacher_hash: str) -> str | None:
    """Why it lacks some of a teacher's tokens at their ids, if it does."""
    vocabulary = tokenizer.get_vocab()
    if vocabulary_hash(vocabulary, teacher_size) == teacher_hash:
        return None
    size = max(vocabulary.values(), default=-1) + 1
    if size < teacher_size:
        return f"it has {size:,} tokens and the teacher's {teacher_size:,}"
    return f"some of the teacher's {teacher_size:,} ids stand for other tokens in it"


def check_student(folder: Folder, tokenizer: Tokenizer) -> None:
    teacher = folder.manifest["tokenizer"]
    if teacher is None:
        raise DataError(f"the teacher of {folder.path} had no tokenizer to compare with")
    if cause := misfit(tokenizer, teacher["size"], teacher["vocabulary"]):
        raise DataError(
            f"the student's tokenizer does not fit {folder.path}, "
            f"whose teacher was {folder.manifest['model']['path']}: {cause}"
        )


def check_same_tokenizer(first: Folder, other: Folder) -> None:
    if _meaning_of_ids(first) != _meaning_of_ids(other):
        raise DataError(
            f"cannot join {first.path} and {other.path}: their teachers' tokenizers differ "
            f"({_describe(first)}; {_describe(other)})"
        )


def _meaning_of_ids(folder: Folder) -> object:
    """Without a tokenizer, only the same model vouches for the ids."""
    tokenizer = folder.manifest["tokenizer"]
    if tokenizer is None:
        return folder.manifest["vocab_size"], folder.manifest["model"].get("config")
    return tokenizer["vocabulary"]


def _describe(folder: Folder) -> str:
    tokenizer = folder.manifest["tokenizer"]
    tokens = f"{tokenizer['size']:,} tokens" if tokenizer else "none"
    return f"{folder.manifest['model']['path']} has {tokens}"
