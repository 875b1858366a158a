"""Each token's bytes, from tokenizer.json.

A tokenizer's own decoding turns part of a character into U+FFFD, and the report wants the part.
"""

import json
import re
from pathlib import Path
from typing import Any

from ._errors import DataError
from ._paths import path_kind


class Vocabulary:
    """Without pieces, every token reads as its id."""

    def __init__(self, pieces: dict[int, str], added: dict[int, str], byte_level: bool) -> None:
        self._pieces, self._added, self._byte_level = pieces, added, byte_level
        self.size = max([*pieces, *added], default=-1) + 1

    @classmethod
    def of_ids(cls) -> "Vocabulary":
        return cls({}, {}, byte_level=False)

    @classmethod
    def of_job(cls, manifest: dict[str, Any], model: Path | None) -> "Vocabulary":
        """From the folder `model`, or else from where the job had its model."""
        if not manifest["tokenizer"] and not model:
            raise DataError("the job had no tokenizer")
        model = model or Path(manifest["model"]["path"])
        try:
            vocabulary = cls._read(model)
        except DataError:
            raise
        except OSError as error:
            raise DataError(f"cannot read {error.filename or model}: {error.strerror}") from error
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DataError(f"the tokenizer in {model} is damaged, or is not BPE") from error
        size = (manifest["tokenizer"] or {}).get("size", vocabulary.size)
        if vocabulary.size != size:
            raise DataError(f"{model} has {vocabulary.size:,} tokens, and the job's had {size:,}")
        return vocabulary

    @classmethod
    def _read(cls, model: Path) -> "Vocabulary":
        tokenizer = json.loads((model / "tokenizer.json").read_bytes())
        pieces = {token: piece for piece, token in tokenizer["model"]["vocab"].items()}
        added = {token["id"]: token["content"] for token in tokenizer.get("added_tokens", [])}
        # Transformers also takes added tokens from the file beside it.
        if path_kind(config := model / "tokenizer_config.json") != "absent":
            more = json.loads(config.read_bytes()).get("added_tokens_decoder") or {}
            added |= {int(token): about["content"] for token, about in more.items()}
        return cls(pieces, added, '"ByteLevel"' in json.dumps(tokenizer.get("decoder")))

    def has(self, token: int) -> bool:
        return token in self._pieces or token in self._added

    def is_added(self, token: int) -> bool:
        return token in self._added

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token].encode()
        piece = self._pieces.get(token)
        if piece is None:
            return f" #{token}".encode()
        if self._byte_level:
            return b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in piece)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()


def _byte_level_alphabet() -> dict[str, bytes]:
    """A printable Latin-1 byte stands for itself, and the others take the letters from U+0100."""
    others = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    moved = {byte: 0x100 + i for i, byte in enumerate(others)}
    return {chr(moved.get(byte, byte)): bytes([byte]) for byte in range(256)}


_BYTE_OF_LETTER = _byte_level_alphabet()
