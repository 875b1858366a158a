"""Makes Transformers take the experts that a job took, where the choice is a near tie.

Rounding decides a near tie. One token that goes the other way can cost more divergence than all the
rounding in its row, and it moves every later token that attends to it, so leaving those out would
leave little. Instead, a near tie is settled whichever way brings its token closer to the job, and
every token is held to the usual bound. A wrong choice that is no near tie remains an error.
"""

from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

import torch

from support import oracle


class Pass(NamedTuple):
    logprobs: torch.Tensor  # [tokens - 1, vocabulary]
    logits: torch.Tensor  # what the routers choose by: [layers, tokens, experts]
    routes: torch.Tensor  # [layers, tokens, experts a token]

    def leads(self):
        """The last chosen expert's logit less the best other's: negative if it was overruled."""
        others = self.logits.scatter(-1, self.routes, -torch.inf)
        return (self.logits.gather(-1, self.routes).amin(-1) - others.amax(-1))[:, :-1]


@contextmanager
def _steered(model, routes):
    """One pass takes the given experts, and the routers' own where those are -1 or not given.
    Yields the lists that get each layer's logits and experts."""
    logits, taken = [], []

    def steer(router, arguments, output):
        _, own_shares, experts = output
        own_logits = oracle.router_logits(router, output)
        if routes is not None:
            given = routes[len(taken)].to(experts.device)
            experts = torch.where(given < 0, experts, given)
        is_softmax = oracle.correction_bias(router, arguments) is None
        scores = own_logits.float().softmax(-1) if is_softmax else own_logits.float().sigmoid()
        shares = scores.gather(-1, experts)
        if getattr(router, "norm_topk_prob", True):
            shares /= shares.sum(-1, keepdim=True)
        shares *= getattr(router, "routed_scaling_factor", 1)
        if hasattr(router, "per_expert_scale"):
            shares *= router.per_expert_scale[experts]
        logits.append(oracle.router_ranks(router, arguments, own_logits))
        taken.append(experts)
        return output[0], shares.to(own_shares.dtype), experts

    hooks = [router.register_forward_hook(steer) for router in oracle.routers(model)]
    yield logits, taken
    for hook in hooks:
        hook.remove()


def _run(model, tokens, routes=None):
    with _steered(model, routes) as (logits, taken):
        logprobs = oracle.distributions(model, tokens)
    return Pass(logprobs, torch.stack(logits).cpu(), torch.stack(taken).cpu())


@torch.no_grad()
def _closest(model, tokens, trials, stored):
    """Of several routes, the one that predicts most like `stored` after the tokens. They run as one
    batch, since a pass of so small a model takes a GPU no longer for that."""
    ids = torch.tensor([int(token) for token in tokens], device=model.device)
    with _steered(model, torch.cat([routes[:, : len(ids)] for routes in trials], 1)):
        logits = model(ids.repeat(len(trials), 1), use_cache=False).logits[:, -1]
    return trials[int(oracle.divergences(logits, stored).argmin())]


def _other_routes(current, token, margins):
    """Each exchange of two of a token's experts that are a near tie. All later choices are open."""
    for layer, margin in enumerate(margins.tolist()):
        logits, chosen = (
            current.logits[layer, token].tolist(),
            current.routes[layer, token].tolist(),
        )
        for (place, expert), other in product(enumerate(chosen), range(len(logits))):
            if other not in chosen and 0 <= logits[expert] - logits[other] < margin:
                routes = current.routes.clone()
                routes[:, token + 1 :] = routes[layer + 1 :, token] = -1
                routes[layer, token, place] = other
                yield routes


def _settle(model, tokens, current, stored, margins, usual):
    """From the first token on. One that is within twice the `usual` divergence needs no trial."""

    def distances(candidate):
        return oracle.divergences(candidate.logprobs, stored).tolist()

    apart = distances(current)
    for token in range(len(stored)):
        while apart[token] > 2 * usual and (trials := list(_other_routes(current, token, margins))):
            best = _run(model, tokens, _closest(model, tokens[: token + 1], trials, stored[token]))
            if distances(best)[token] >= apart[token]:
                break
            current, apart = best, distances(best)
    return current


def follow(reference, peer, rows):
    """Both models' log-distributions on the job's routes, for rows in which every token is a
    target; then which targets' tokens have a near tie, and which took the second choice."""
    exact = [_run(reference, row.tokens) for row in rows]
    rough = [_run(peer, row.tokens, own.routes) for row, own in zip(rows, exact, strict=True)]
    pairs = list(zip(exact, rough, strict=True))
    # A near tie is one that the peer's greatest error in that layer, on both logits, could upset.
    margins = 2 * torch.cat([(a.logits - b.logits).abs() for a, b in pairs], 1).amax((1, 2))
    usual = float(torch.cat([oracle.divergences(a.logprobs, b.logprobs) for a, b in pairs]).mean())
    for index, row in enumerate(rows):
        stored = torch.from_numpy(row.targets["logprobs"]).to(reference.device)
        settled = _settle(reference, row.tokens, exact[index], stored, margins, usual)
        if settled is not exact[index]:
            exact[index], rough[index] = settled, _run(peer, row.tokens, settled.routes)
    leads = torch.cat([each.leads() for each in exact], 1)
    logprobs = (torch.cat([each.logprobs for each in passes]) for passes in (exact, rough))
    return *logprobs, (leads < margins[:, None]).any(0).numpy(), (leads < 0).any(0).numpy()
