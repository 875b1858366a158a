"""Teacher: batches from a running `llmbatch serve`."""

import math
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ._collate import NO_LABEL, collate
from ._errors import DataError
from ._server import Arrays, Server
from ._vocabulary import Tokenizer, misfit

Given = Tensor | ArrayLike


class Teacher:
    """A client of `llmbatch serve`. Threads and forked or spawned processes may share one.

    Args:
        address: The server's URL, or its `--address-file`.
        api_key: Its key, if that is not in LLMBATCH_API_KEY.
        timeout: The seconds that one batch may take, or None for no limit. Until then, a server
            that is loading, full, restarting or unreachable is tried again; after them comes a
            TimeoutError.
    """

    def __init__(
        self,
        address: str | os.PathLike[str],
        *,
        api_key: str | None = None,
        timeout: float | None = 1800,
    ) -> None:
        self._server = Server(address, api_key, math.inf if timeout is None else timeout)

    def __repr__(self) -> str:
        return f"<llmbatch.Teacher at {self._server}>"

    def check_tokenizer(self, tokenizer: Tokenizer) -> None:
        """Raises DataError unless it has each of the teacher's tokens, at the same id."""
        without_targets = _Question.of([[0]], None, None, None)
        _, teacher = self._server.score(without_targets.request())
        if "tokenizer_size" not in teacher:
            raise DataError(f"the teacher at {self._server} has no tokenizer to compare with")
        size = int(teacher["tokenizer_size"])
        if cause := misfit(tokenizer, size, teacher["tokenizer_vocabulary"]):
            raise DataError(
                f"the student's tokenizer does not fit the teacher at {self._server}: {cause}"
            )

    def score(
        self,
        input_ids: Given,
        attention_mask: Given | None = None,
        labels: Given | None = None,
        query_ids: Given | None = None,
    ) -> dict[str, Tensor]:
        """The teacher's distributions, on the CPU and as `collate` gives them.

        The batch keeps the padding that it was given, so it lines up with the student's logits.

        Args:
            input_ids: [rows, tokens], on any device.
            attention_mask: 0 at padding, which may be on either side. The teacher never sees it.
            labels: -100 except at targets, not shifted. Without them, every token is a target.
                A row's first token never is.
            query_ids: Ids whose logprobs are wanted too, with -1 for none. Either [rows, tokens, N]
                and not shifted, as `logits.topk(N).indices` is, or [rows, targets, N].
        """
        return self._fetch(_Question.of(input_ids, attention_mask, labels, query_ids))

    def submit(
        self,
        input_ids: Given,
        attention_mask: Given | None = None,
        labels: Given | None = None,
        query_ids: Given | None = None,
    ) -> Future[dict[str, Tensor]]:
        """As `score`, without waiting. The arguments are copied, so the caller may change them."""
        question = _Question.of(input_ids, attention_mask, labels, query_ids)
        future: Future[dict[str, Tensor]] = Future()
        future.set_running_or_notify_cancel()

        def answer() -> None:
            try:
                future.set_result(self._fetch(question))
            except Exception as error:
                future.set_exception(error)

        # Not a pool's thread, which a forked child would wait for in vain.
        threading.Thread(target=answer, name="llmbatch.Teacher", daemon=True).start()
        return future

    def _fetch(self, question: "_Question") -> dict[str, Tensor]:
        request = question.request()
        targets, metadata = self._server.score(request)
        if question.query_ids is not None:
            targets["query_ids"] = question.query_ids
        # As a job numbers records of token ids.
        common: dict[str, Any] = {"sample": 0, "prompt_length": 0}
        common["vocab_size"] = int(metadata["vocab_size"])
        if metadata["kd_temperatures"]:
            common["kd_temperatures"] = np.array(metadata["kd_temperatures"].split(","), np.float32)
        edges = request["target_start"]
        rows = [
            {name: values[edges[row] : edges[row + 1]] for name, values in targets.items()}
            | {"record": row, "input_ids": ids, "position": np.flatnonzero(question.is_target[row])}
            | common
            for row, ids in enumerate(question.ids)
        ]
        return collate(rows) | {"attention_mask": torch.from_numpy(question.is_token).long()}


@dataclass(frozen=True)
class _Question:
    """A batch's own copy of its arguments. The first three are [rows, tokens]."""

    ids: NDArray[Any]
    is_token: NDArray[Any]
    is_target: NDArray[Any]
    query_ids: NDArray[Any] | None  # [all targets, N]

    @classmethod
    def of(
        cls, input_ids: Given, mask: Given | None, labels: Given | None, query_ids: Given | None
    ) -> "_Question":
        ids = _copied(input_ids)
        if ids.ndim != 2 or ids.size == 0:
            raise ValueError(f"input_ids must be [rows, tokens], not {list(ids.shape)}")
        is_token = (
            np.ones_like(ids, bool) if mask is None else _like(ids, "attention_mask", mask) != 0
        )
        is_target = is_token & (is_token.cumsum(1) > 1)
        if labels is not None:
            own = _like(ids, "labels", labels)
            is_target &= own != NO_LABEL
            if (own != ids)[is_target].any():
                raise ValueError(f"a label must be the token at its own index, or {NO_LABEL}")
        if (is_target[:, 1:] & ~is_token[:, :-1]).any():
            raise ValueError(
                "a target follows padding inside its row, so the student would predict it from "
                "that padding; pad only at a row's ends"
            )
        asked = None if query_ids is None else _at_targets(_copied(query_ids), is_target)
        return cls(ids, is_token, is_target, asked)

    def request(self) -> Arrays:
        arrays = {
            "input_ids": self.ids[self.is_token],
            "token_start": np.cumsum([0, *self.is_token.sum(1)]),
            "position": (self.is_token.cumsum(1) - 1)[self.is_target],
            "target_start": np.cumsum([0, *self.is_target.sum(1)]),
        }
        return arrays if self.query_ids is None else arrays | {"query_ids": self.query_ids}


def _copied(values: Given) -> NDArray[Any]:
    return np.array(values.detach().cpu().numpy() if isinstance(values, Tensor) else values)


def _like(ids: NDArray[Any], name: str, values: Given) -> NDArray[Any]:
    array = _copied(values)
    if array.shape != ids.shape:
        raise ValueError(f"{name} is {list(array.shape)}, and input_ids is {list(ids.shape)}")
    return array


def _at_targets(query_ids: NDArray[Any], is_target: NDArray[Any]) -> NDArray[Any]:
    """A row has fewer targets than tokens, so the two shapes differ. But logits that were cut for
    the shift can have the second."""
    rows, tokens = is_target.shape
    most = int(is_target.sum(1).max())
    shapes = (rows, tokens), (rows, most)
    if query_ids.shape[:-1] not in shapes or query_ids.shape[-1] == 0:
        raise ValueError(
            f"query_ids must be [{rows}, {tokens}, N] by token or [{rows}, {most}, N] by target, "
            f"not {list(query_ids.shape)}"
        )
    row, position = is_target.nonzero()
    by_token = query_ids.shape[1] == tokens
    index = position - 1 if by_token else (is_target.cumsum(1) - 1)[is_target]
    if most == tokens - 1 and (index != position - 1).any():
        is_spare = np.arange(most) >= is_target.sum(1, keepdims=True)
        if (query_ids[is_spare] != -1).any():
            raise ValueError(
                f"query_ids of [{rows}, {most}, N] go by target, and must be -1 past a row's last. "
                "If they go by token, give them whole, without cutting off the last position"
            )
    return np.asarray(query_ids[row, index])
