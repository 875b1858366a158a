"""The expected loss, by torch's kl_div on whole distributions, and what else the tests share."""

import weakref

import numpy as np
import torch
from torch.nn.functional import kl_div
from torch.utils._python_dispatch import TorchDispatchMode

DIVERGENCES = ["forward", "reverse", "jsd"]
TAILS = ["bucket", "renormalize", "draws"]
TEMPERATURES = [1, 0.7, 2]
VOCAB = 958


def divergence_of(teacher, student, name):
    def kl(p, q):
        return kl_div(q.log(), p.log(), reduction="sum", log_target=True)

    if name == "jsd":
        mixture = (teacher + student) / 2
        return (kl(teacher, mixture) + kl(student, mixture)) / 2
    return kl(teacher, student) if name == "forward" else kl(student, teacher)


def expected_loss(dense, logits, divergence, temperature=1, entries=None, bucket=True):
    """Target by target, in float64. Of `entries` it takes only which tokens were stored."""
    losses = []
    for r, row in enumerate(dense):
        for t, position in enumerate(row["position"]):
            teacher = (torch.tensor(row["logprobs"][t]).double() / temperature).softmax(0)
            student = (logits[r, position - 1].double() / temperature).softmax(0)
            ids = range(VOCAB) if entries is None else entries[r]["top_ids"][t].tolist()
            ids = [token for token in ids if 0 <= token < len(student)]
            p, q = teacher[ids], student[ids]
            if entries is not None and bucket:
                p, q = (torch.cat([x, 1 - x.sum(0, True)]) for x in (p, q))
            losses.append(divergence_of(p / p.sum(), q / q.sum(), divergence))
    return torch.stack(losses).mean()


def assert_same_loss(loss, expected, logits):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-4, atol=1e-6)
    gradients = (torch.autograd.grad(3 * value, logits)[0] for value in (loss, expected))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)


def with_queries(rows, dense, logits, count=12):
    """At the student's best ids, of which some are entries, one stands twice and one is absent."""
    for row, whole, own in zip(rows, dense, logits, strict=True):
        ids = own[torch.tensor(row["position"]) - 1].topk(count).indices.numpy()
        ids[:, 3], ids[:, 5] = ids[:, -1], -1
        logprobs = np.where(ids < 0, -np.inf, np.take_along_axis(whole["logprobs"], ids, 1))
        yield row | {"query_ids": ids, "query_logprobs": logprobs.astype(row["top_logprobs"].dtype)}


class Allocations(TorchDispatchMode):
    """The most bytes that the operations' results hold at once."""

    def __init__(self, *existing):
        super().__init__()
        self.sizes, self.peak = {given.untyped_storage().data_ptr(): 0 for given in existing}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr())
                self.peak = max(self.peak, sum(self.sizes.values()))
        return result
