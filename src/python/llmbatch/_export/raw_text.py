"""A generated answer as the teacher wrote it, with its special tokens.

Version 0.1.0 stored only the text without them, so for its folders they are put back from the
row's tokens.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from .._dataset import Dataset
from .._errors import DataError
from .._part import Row
from .._token_bytes import Vocabulary


class RawTexts:
    """`notices` says where special tokens may be missing, once `details` has been gone through."""

    def __init__(self, rows: Dataset, model: Path | None) -> None:
        self.notices: list[str] = []
        self._vocabularies: dict[str, Vocabulary] = {}
        self._obstacles: dict[str, str] = {}
        for folder, manifest in zip(rows.folders, rows.manifests, strict=True):
            if "input_revision" in manifest or not manifest["tokenizer"]:
                continue
            try:
                self._vocabularies[manifest["job_id"]] = Vocabulary.of_job(manifest, model)
            except DataError as error:
                if model:
                    raise
                self._obstacles[manifest["job_id"]] = (
                    f"The answers of {folder} lack their special tokens, "
                    f"unless --model is given: {error}."
                )

    def details(self, rows: Dataset) -> Iterator[Row]:
        """The rows' details, each with `raw_text` if it has `text`."""
        with_tokens = iter(rows.select_columns("input_ids"))
        for details in rows.details():
            tokens = next(with_tokens)["input_ids"] if self._vocabularies else None
            if details.get("text") is None or "raw_text" in details:
                yield details
                continue
            text = details["text"]
            if obstacle := self._obstacles.pop(details["job_id"], None):
                self.notices.append(obstacle)
            if tokens is not None and (vocabulary := self._vocabularies.get(details["job_id"])):
                answer = tokens[details["prompt_length"] :].tolist()
                text = _restored(text, answer, vocabulary, details["finish"] != "length")
            yield details | {"raw_text": text}


def _pieces(answer: Sequence[int], vocabulary: Vocabulary) -> Iterator[tuple[str, bool]]:
    """The text of each added token, and of each run of others, and which of the two it is."""
    for is_added, run in groupby(filter(vocabulary.has, answer), vocabulary.is_added):
        spelled = [vocabulary.bytes_of(token) for token in run]
        for piece in spelled if is_added else [b"".join(spelled)]:
            yield piece.decode(errors="replace"), is_added


def _restored(text: str, answer: Sequence[int], vocabulary: Vocabulary, has_stopped: bool) -> str:
    """An added token that `text` lacks was special. `text` also says where the answer was cut."""
    parts, done = [], 0
    for piece, is_added in _pieces(answer[:-1] if has_stopped else answer, vocabulary):
        if is_added and not text.startswith(piece, done):
            parts.append(piece if done <= len(text) else "")
            continue
        lost_space = not parts and piece.startswith(" ") and not text.startswith(piece[:2])
        parts.append(text[done : done + len(piece) - lost_space])
        done += len(piece) - lost_space
    return "".join(parts) + text[done:]
