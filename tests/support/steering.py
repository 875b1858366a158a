"""Penalties, biases, min_tokens and the thinking budget, as vLLM defines them, in NumPy."""

import json

import numpy as np

from support.checkpoints import FIRST_BYTE, random_tokens
from support.harness import TEACHER
from support.variants import EOS

VOCABULARY = json.loads((TEACHER / "tokenizer.json").read_bytes())["model"]["vocab"]


def ids(text):
    """For the tiny checkpoints, whose tokens are bytes. The text is printable ASCII, no space."""
    return [VOCABULARY[letter] for letter in text]


def marks(opening, closing):
    config = {"reasoning_start_str": opening, "reasoning_end_str": closing}
    return f"--reasoning-config={json.dumps(config)}"


def favouring(text, bias):
    return {str(token): bias for token in ids(text)}


def answer(row):
    return row.tokens[row.prompt_length :].tolist()


def less_counts(scores, earlier, settings):
    counts = np.bincount(earlier, minlength=len(scores)).astype(np.float64)
    frequency, presence = (settings.get(f"{name}_penalty", 0) for name in ("frequency", "presence"))
    return scores - frequency * counts - presence * (counts > 0)


def assert_greedy_follows(row, settings):
    """From the row's own logprobs, so for all but the repetition penalty, which needs logits."""
    tokens = answer(row)
    for position, logprobs in zip(row.targets["position"], row.targets["logprobs"], strict=True):
        index = position - row.prompt_length
        scores = logprobs.astype(np.float64)
        for token, bias in settings.get("logit_bias", {}).items():
            scores[int(token)] += bias
        if index < settings.get("min_tokens", 0):
            scores[[EOS, *settings.get("stop_token_ids", [])]] = -np.inf
        scores = less_counts(scores, np.array(tokens[:index], int), settings)
        assert scores[tokens[index]] > scores.max() - 1e-4, f"record {row.record}, token {index}"


def forced_positions(row, opening, closing, budget, forced=None):
    """Also checks that the tokens there are the closing, as far as the row goes."""
    tokens, forced = row.tokens.tolist(), forced or closing
    positions, opened_at, closed_at, at = [], None, 0, 0
    while at < len(tokens):
        if opened_at is not None and at >= row.prompt_length and at - opened_at >= budget:
            run = tokens[at : at + len(forced)]
            assert run == forced[: len(run)], f"record {row.record}, position {at}"
            positions += range(at, at + len(run))
            at += len(run)
            opened_at, closed_at = None, at
            continue
        at += 1
        if opened_at is None and tokens[closed_at:at][-len(opening) :] == opening:
            opened_at = at
        elif opened_at is not None and tokens[:at][-len(closing) :] == closing:
            opened_at, closed_at = None, at
    return positions


def assert_budget_kept(row, *rules, **more):
    """Returns how many tokens were forced."""
    forced = forced_positions(row, *rules, **more)
    drawn = [at for at in range(row.prompt_length, len(row.tokens)) if at not in forced]
    assert row.targets["position"].tolist() == drawn
    assert row.json.get("forced_tokens", 0) == len(forced)
    return len(forced)


GREEDY = [
    {"presence_penalty": 1.5},
    {"frequency_penalty": 0.7, "presence_penalty": -2},
    {"frequency_penalty": 2, "logit_bias": favouring("abc", 12) | {"260": 9, "7": -100}},
    {"frequency_penalty": -0.2, "logit_bias": favouring("xyz", 3)},
    {"logit_bias": {str(EOS): 100}, "min_tokens": 9},
    {"logit_bias": favouring("ab", 50), "stop_token_ids": ids("ab"), "min_tokens": 1},
]

# Each kind of steering, alone and with the filters, beside rows without.
MIXED_MARKS = marks("(", "))")
_THINKING = {"logit_bias": favouring("()", 5)}
MIXED = [
    {"repetition_penalty": 1.8, "frequency_penalty": 0.4, "top_k": 9},
    {},
    {"presence_penalty": 2, "top_p": 0.8, "min_tokens": 7, "stop_token_ids": [200]},
    _THINKING | {"thinking_token_budget": 3},
    _THINKING | {"thinking_token_budget": 0, "repetition_penalty": 0.8, "min_p": 0.05},
    {"frequency_penalty": 1, "repetition_penalty": 1.3, "temperature": 0},
]


def with_prompts(settings, length=12):
    """No prompt has a mark of thinking, which are all among the first bytes."""
    prompts = (random_tokens(length + n, n, limit=100) for n in range(len(settings)))
    return [
        {"prompt_token_ids": [token + 100 + FIRST_BYTE for token in prompt]} | own
        for prompt, own in zip(prompts, settings, strict=True)
    ]
