"""The forms of other projects' trainers.

Each sets the student's logits at index i against entry i, so the target at position p goes to
index p - 1. Each wants K real ids with finite values at every index, also where it is masked.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._best_entries import log_sum, with_best_entries
from .._dataset import Dataset
from .._errors import DataError
from .._part import Row
from .._wording import counted
from .form import Form, Settings
from .json_files import write_json_lines

_IGNORED = -100
_COLUMNS = {"input_ids", "position", "top_ids", "top_logprobs", "tail_logprob", "logprobs"}
# The trainers take exp and then log again in float32, which must not give -inf.
_LOWEST_LOGPROB = -60.0


@dataclass
class _Aligned:
    """A row with one entry for each token. Entry i predicts token i + 1 where `mask` is set."""

    tokens: NDArray[np.int32]
    mask: NDArray[np.bool_]
    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]


class _Trainer(Form):
    renormalizes_student = False

    def __init__(self, rows: Dataset, settings: Settings) -> None:
        super().__init__(rows, settings)
        if "logprobs" in rows.columns and not settings.logprobs:
            raise DataError(
                f"the job stored --logprobs all, and {self.name} reads a few entries a target; "
                "say how many, as in --logprobs 64"
            )
        # A model may have more logits than its tokenizer has tokens, and its student fewer.
        self.vocabulary: int = min(
            min(job["vocab_size"], (job["tokenizer"] or {}).get("size", math.inf))
            for job in rows.manifests
        )
        self.entries = min(self.entries, self.vocabulary)
        if self.entries == 1 and self.renormalizes_student:
            raise DataError(
                f"{self.name} renormalises both sides over the entries, so with one entry a "
                "target its loss is 0 for any student; it needs a larger --logprobs"
            )
        self._entries_without_token = 0

    def objection(self, details: Row) -> str | None:
        return super().objection(details) if details["target_count"] else "without a target"

    def aligned(self, rows: Dataset, length: int | None = None) -> Iterator[_Aligned]:
        """With `length`, padded to it on the right; `tokens` never is."""
        for row in rows.select_columns(_COLUMNS.intersection(rows.columns)):
            shape = (length or len(row["input_ids"]), self.entries)
            mask = np.zeros(shape[0], bool)
            ids = np.tile(np.arange(self.entries, dtype=np.int32), (shape[0], 1))
            # Half the mass, because a trainer may take the log of the rest before it masks.
            logprobs = np.full(shape, -math.ceil(math.log(2 * self.entries)), np.float32)
            at = row["position"] - 1
            mask[at] = True
            ids[at], logprobs[at] = self._filled(with_best_entries(row, self.entries))
            yield _Aligned(row["input_ids"], mask, ids, logprobs)

    def remarks(self) -> list[str]:
        count = self._entries_without_token
        remark = f"entries replaced because the tokenizer lacks their ids: {count:,}"
        return [remark] if count else []

    def _filled(self, row: Row) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """The entries, with stand-ins last for those that `--mass` cut or that have no token.

        A stand-in is one of the highest ids, with the mean probability of a token in the tail.
        None repeats an id: that would count the student's probability twice.
        """
        ids, logprobs = row["top_ids"], row["top_logprobs"]
        self._entries_without_token += int((ids >= self.vocabulary).sum())
        absent = (ids < 0) | (ids >= self.vocabulary)
        if absent.any():
            outside = np.maximum(row["vocab_size"] - (ids >= 0).sum(axis=1), 1)
            mean = (row["tail_logprob"] - np.log(outside))[:, None]
            least = np.min(logprobs, axis=1, where=~absent, initial=0, keepdims=True)
            logprobs = np.where(absent, np.minimum(mean, least), logprobs)
            ids = np.where(absent, self._unused_ids(ids, absent), ids)
            order = np.argsort(absent, axis=1, kind="stable")
            ids, logprobs = (np.take_along_axis(a, order, axis=1) for a in (ids, logprobs))
        return ids, np.maximum(logprobs, _LOWEST_LOGPROB)

    def _unused_ids(self, ids: NDArray[np.int32], absent: NDArray[np.bool_]) -> NDArray[np.intp]:
        """For the nth absent entry of a target, the nth highest id that it does not have."""
        from_top = self.vocabulary - 1 - ids
        used = np.zeros(ids.shape, bool)
        target, entry = np.nonzero(~absent & (from_top < self.entries))
        used[target, from_top[target, entry]] = True
        unused = self.vocabulary - 1 - np.argsort(used, axis=1, kind="stable")
        return np.take_along_axis(unused, absent.cumsum(axis=1) - 1, axis=1)


class DistillKit(_Trainer):
    """Its raw top-k columns, in rows of one length: it stacks them, and drops odd ones at the end.

    Rows are padded and not packed, because it would let one attend to another.
    """

    name = "distillkit"
    is_parquet = True

    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        from .parquet_files import write_parquet

        records = map(self._record, self.aligned(rows, longest))
        write_parquet(records, folder, self.settings.file_rows)
        remarks = self.remarks()
        padding = 1 - sum(row["token_count"] for row in rows.details()) / (len(rows) * longest)
        if padding > 0.5:
            remarks.append(
                f"{padding:.0%} of the tokens are padding up to the longest row; "
                "--max-length N --skip-unfit leaves out long rows"
            )
        return [
            *remarks,
            f"DistillKit needs prepacked: true, remove_unused_columns: false, sequence_length: "
            f"{longest}, and d: {self.vocabulary}, k and exact_k: {self.entries}",
        ]

    @staticmethod
    def _record(row: _Aligned) -> Row:
        tokens = np.pad(row.tokens, (0, len(row.mask) - len(row.tokens)))
        # Rounding can take the sum to 1, and then its bucket for the tail is NaN.
        excess = np.maximum(log_sum(row.logprobs) + np.float32(1e-6), 0)
        return {
            "input_ids": tokens,
            "attention_mask": (np.arange(len(tokens)) < len(row.tokens)).astype(np.int8),
            "labels": np.where(row.mask, tokens, _IGNORED),  # its mask is labels >= 0, unshifted
            "token_ids": row.ids,
            "top_values": row.logprobs - excess[:, None],
        }


class NemoAligner(_Trainer):
    """The lines of its compute_topk_logits.py. Logprobs serve as logits whose log-sum-exp is 0."""

    name = "nemo-aligner"
    renormalizes_student = True

    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        records = (self._record(row, index) for index, row in enumerate(self.aligned(rows)))
        chunk = min(self.settings.file_rows or self._chunk_rows(len(rows)), len(rows))
        write_json_lines(records, folder, "train_{}.jsonl", chunk)
        chunks, rest = divmod(len(rows), chunk)
        advice = [
            f"NeMo-Aligner needs n_chunks={chunks}, n_examples_per_chunk={chunk} and a "
            f"seq_length of at least {longest - 1}"
        ]
        if rest:
            advice.append(
                f"it reads only chunks of one size, so not the {counted(rest, 'row')} of "
                f"train_{chunks}.jsonl, which can serve for validation"
            )
        return self.remarks() + advice

    @staticmethod
    def _chunk_rows(rows: int) -> int:
        """Few, since it reads a chunk from its start for each row; and with the least left over."""
        return min(range(128, 31, -1), key=lambda chunk: rows % chunk)

    @staticmethod
    def _record(row: _Aligned, index: int) -> Row:
        return {
            "tokens": row.tokens[:-1],
            "labels": row.tokens[1:],
            "loss_mask": row.mask[:-1].astype(np.int8),
            "topk_token_ids": row.ids[:-1],
            "topk_logits": row.logprobs[:-1].astype(np.float64).round(6),
            "log_sum_exp_logits": np.zeros(len(row.tokens) - 1),
            "index": index,
        }


class Axolotl(_Trainer):
    """The columns that its KD trainer takes, which it loads as they are.

    Its other way in, from messages, tokenises them again and lays the entries against the row's
    end. That cannot express turns in between, and is off by one from what its loss expects.
    """

    name = "axolotl"
    is_parquet = True
    renormalizes_student = True  # under kd_normalize_topk
    options = ("logprobs", "kd_temperature")

    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        from .parquet_files import write_parquet

        temperature = self.settings.kd_temperature or 1.0
        records = (self._record(row, temperature) for row in self.aligned(rows))
        write_parquet(records, folder, self.settings.file_rows)
        return [
            *self.remarks(),
            f"axolotl needs kd_temperature: {temperature}, kd_normalize_topk: true and a "
            f"sequence_len of at least {longest}",
        ]

    @staticmethod
    def _record(row: _Aligned, temperature: float) -> Row:
        # Its loss softens only the student, and takes these to add up to 1.
        softened = (row.logprobs - row.logprobs[:, :1]) / np.float32(temperature)
        return {
            "input_ids": row.tokens,
            "attention_mask": np.ones(len(row.tokens), np.int8),
            "labels": np.where(np.roll(row.mask, 1), row.tokens, _IGNORED),
            "target_token_ids": row.ids,
            "target_logprobs": softened - log_sum(softened)[:, None],
            "target_mask": np.broadcast_to(row.mask[:, None], row.ids.shape).astype(np.int8),
        }
