"""The divergence at each target, from the student's logits and what is stored of the teacher.

Every function takes [targets, ...]. The student's logits are already divided by the temperature.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

Stored = Mapping[str, Tensor]

# Stands for -inf where a log-sum-exp of nothing else would give a NaN gradient.
_ABSENT = -1e30
# What an impossible outcome counts as, so that a divergence that is infinite is merely large.
_IMPOSSIBLE = math.log(1e-30)


@dataclass(frozen=True)
class Divergence:
    # Each outcome's share, from the teacher's logprob and the student's.
    terms: Callable[[Tensor, Tensor], Tensor]
    # A term's derivative by the student's probability, from log(student / teacher).
    slope: Callable[[Tensor], Tensor] | None


def _forward(teacher: Tensor, student: Tensor) -> Tensor:
    return teacher.exp() * (teacher - student)


def _reverse(teacher: Tensor, student: Tensor) -> Tensor:
    return _forward(student, teacher)


FORWARD = Divergence(_forward, None)
REVERSE = Divergence(_reverse, lambda ratio: ratio + 1)


def jensen_shannon(beta: float) -> Divergence:
    """`beta` is the teacher's share of the mixture. At either end that divergence vanishes, and
    the KL that it approaches in proportion stands for it, as in TRL."""
    if beta in (0, 1):
        return REVERSE if beta else FORWARD
    of_teacher, of_student = math.log(beta), math.log1p(-beta)

    def terms(teacher: Tensor, student: Tensor) -> Tensor:
        mixture = torch.logaddexp(teacher + of_teacher, student + of_student)
        return beta * _forward(teacher, mixture) + (1 - beta) * _forward(student, mixture)

    def slope(ratio: Tensor) -> Tensor:
        return (1 - beta) * (logsigmoid(ratio + of_student - of_teacher) - of_student)

    return Divergence(terms, slope)


def dense(logits: Tensor, stored: Stored, kind: Divergence, temperature: float) -> Tensor:
    teacher = stored["logprobs"] / temperature
    extra = logits.shape[1] - teacher.shape[1]  # if negative, the padding cuts
    teacher = pad(teacher, (0, extra), value=_ABSENT)
    return kind.terms(_normalized(teacher), _normalized(logits)).sum(1)


def sampled(logits: Tensor, stored: Stored, kind: Divergence, temperature: float) -> Tensor:
    """The reverse KL from the token alone. If the student drew it, neither has a bias: the value,
    which is the log of the ratio, nor the gradient, which is that times the logprob's own."""
    student = _normalized(logits).gather(1, stored["token"][:, None])[:, 0]
    return (student.detach() - stored["logprob"]) * (student - student.detach()).exp()


def renormalized(logits: Tensor, stored: Stored, kind: Divergence, temperature: float) -> Tensor:
    ids, known = _known(stored["top_ids"], logits)
    teacher = (stored["top_logprobs"] / temperature).where(known, _ABSENT)
    student = logits.gather(1, ids).where(known, _ABSENT)
    return kind.terms(_normalized(teacher), _normalized(student)).sum(1)


def bucketed(logits: Tensor, stored: Stored, kind: Divergence, temperature: float) -> Tensor:
    """The entries and one outcome for all other tokens, which the draws refine if given."""
    ids, known = _known(stored["top_ids"], logits)
    others = logits.scatter_add(1, ids, known.to(logits.dtype) * _ABSENT)
    student = torch.cat([logits.gather(1, ids).where(known, _ABSENT), others.logsumexp(1, True)], 1)

    top, tail = _tempered(stored, temperature)
    tail = torch.cat([top.where(~known, _ABSENT), tail], 1).logsumexp(1, True)
    # A student whose every token is an entry has nowhere to put the tail.
    tail = tail.where(known.sum(1, True) < logits.shape[1], _ABSENT)
    teacher = _normalized(torch.cat([top.where(known, _ABSENT), tail], 1))

    normalizer, student = student.logsumexp(1, True), _normalized(student)
    divergence = kind.terms(teacher, student).sum(1)
    if "draw_ids" not in stored:
        return divergence
    ids, known = _known(stored["draw_ids"], logits)
    drawn = others.gather(1, ids)
    tail_ratio = student[:, -1:] - teacher[:, -1:]
    in_tail = known & (drawn > _ABSENT / 2)
    teacher = _drawn_teacher(stored, temperature, in_tail, stored["draw_ids"] >= logits.shape[1])
    return divergence + _within_tail(teacher, drawn - normalizer, tail_ratio, in_tail, stored, kind)


def _drawn_teacher(stored: Stored, temperature: float, in_tail: Tensor, lacking: Tensor) -> Tensor:
    """The draws' logprobs. Those in the tail share the mass of those that the student lacks."""
    chance = stored["draw_logprobs"]
    teacher = chance / temperature - stored.get("log_normalizer", 0)
    whole, own = (
        (teacher - chance).where(chosen, _ABSENT).logsumexp(1, True)
        for chosen in (in_tail | lacking, in_tail)
    )
    return teacher + (whole - own)


def _within_tail(
    teacher: Tensor,
    student: Tensor,
    tail_ratio: Tensor,
    in_tail: Tensor,
    stored: Stored,
    kind: Divergence,
) -> Tensor:
    """An unbiased estimate of what the bucket hides.

    For each draw in the tail it takes the token's own term, less the term that the bucket has
    charged for it, over the chance of drawing it. Terms scale with both probabilities, so that
    division is a subtraction from both logprobs.

    Over the tail, the student's probabilities and those charged have the same sum. So taking off
    the tangent adds no bias, and it leaves each draw's part at 0 or more: else the reverse KL goes
    negative, and rewards mass on tokens that were not drawn. The forward KL does without, because
    that keeps its gradient bounded.
    """
    chance = stored["draw_logprobs"]
    teacher, student, charged = (
        (logprob - chance).where(in_tail, 0) for logprob in (teacher, student, teacher + tail_ratio)
    )
    hidden = kind.terms(teacher, student) - kind.terms(teacher, charged)
    if kind.slope:
        hidden = hidden - kind.slope(tail_ratio) * (student.exp() - charged.exp())
    return hidden.sum(1) / (stored["draw_ids"] >= 0).sum(1)


def _tempered(stored: Stored, temperature: float) -> tuple[Tensor, Tensor]:
    """The logprobs of the teacher's entries and of its tail, at the temperature."""
    top, tail = stored["top_logprobs"], stored["tail_logprob"][:, None].clamp(min=_ABSENT)
    if temperature == 1:
        return top, tail
    normalizer = stored["log_normalizer"]
    tempered = top / temperature - normalizer
    remainder = (-tempered.exp().sum(1, True).clamp(max=1)).log1p()
    # The entries' rounding can swamp a small remainder. The truth lies between that of a tail
    # spread over the vocabulary and that of one whose tokens are as likely as they can be.
    best = slice(top.shape[1] - (stored["query_ids"].shape[1] if "query_ids" in stored else 0))
    last = top.where(stored["top_ids"] >= 0, 0)[:, best].amin(1, True)
    spread, peaked = (
        tail + each * (1 / temperature - 1) - normalizer
        for each in (tail - stored["vocab_size"].log(), last.minimum(tail))
    )
    remainder = remainder.clamp(spread.minimum(peaked), spread.maximum(peaked))
    return tempered, remainder.where(tail > _ABSENT, _ABSENT)


def _known(ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Ids that are safe to index with, and which of them are tokens of the student's."""
    known = (ids >= 0) & (ids < logits.shape[1])
    return ids.where(known, 0), known


def _normalized(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(1)
    return logprobs.masked_fill(logprobs < _ABSENT / 2, _IMPOSSIBLE)
