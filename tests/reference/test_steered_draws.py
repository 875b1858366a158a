"""Steered draws against Transformers' logits and its own processors, in vLLM's order."""

import numpy as np
import pytest
import torch
import transformers

from support import oracle, steering
from support.checkpoints import write_checkpoint
from support.harness import llmbatch, read_rows, write_jsonl
from support.variants import EOS

BIAS = steering.favouring("abc", 4) | {str(EOS): 5, "150": -3}
ALL = {
    "repetition_penalty": 1.4,
    "presence_penalty": 0.6,
    "frequency_penalty": 0.3,
    "logit_bias": BIAS,
    "min_tokens": 12,
    "stop_token_ids": steering.ids("a"),
}
SETTINGS = [
    {"repetition_penalty": 3},
    {"repetition_penalty": 0.5, "logit_bias": BIAS},
    ALL,
    ALL | {"top_k": 6},
    ALL | {"top_p": 0.6},
    ALL | {"min_p": 0.2},
    ALL | {"top_k": 30, "top_p": 0.9, "min_p": 0.1},
]


def odds_of_each_token(model, row, settings, temperature):
    tokens, start = torch.tensor(row.tokens[None], dtype=torch.long), row.prompt_length
    stops = [EOS, *settings.get("stop_token_ids", [])]
    biases = {(int(id),): float(bias) for id, bias in settings.get("logit_bias", {"5": 0}).items()}
    before = transformers.LogitsProcessorList(
        [
            transformers.MinNewTokensLengthLogitsProcessor(
                start, settings.get("min_tokens", 0), stops
            ),
            transformers.SequenceBiasLogitsProcessor(biases),
            transformers.RepetitionPenaltyLogitsProcessor(float(settings["repetition_penalty"])),
        ]
    )
    after = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(settings.get("top_k", 1000)),
            transformers.TopPLogitsWarper(settings.get("top_p", 1.0)),
            transformers.MinPLogitsWarper(settings.get("min_p", 0.0)),
        ]
    )
    with torch.no_grad():
        logits = model(tokens).logits[0]
    for at in range(start, len(row.tokens)):
        scores = before(tokens[:, :at], logits[None, at - 1].clone())[0].numpy()
        scores = steering.less_counts(scores, row.tokens[start:at], settings)
        yield (
            row.tokens[at],
            after(tokens[:, :at], torch.tensor(scores)[None])[0].softmax(-1).numpy(),
        )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "llama2")
    return folder, oracle.load(folder)


def generate(folder, shards, *options):
    records = write_jsonl("in.jsonl", steering.with_prompts(SETTINGS, 40))
    layout = [f"--tp={shards}", f"--workers-per-device={shards}", "--threads=1"]
    llmbatch("--model", folder, "--device=cpu", "--max-tokens=24", *layout, *options, records)
    return read_rows("in.logprobs")


@pytest.mark.parametrize("shards", [1, 4])
def test_greedy_tokens_are_transformers(model, shards):
    for row in generate(model[0], shards, "--temperature=0"):
        for token, odds in odds_of_each_token(model[1], row, SETTINGS[row.record], 1.0):
            assert odds[token] > 0.999 * odds.max()


@pytest.mark.parametrize("shards", [1, 2])
def test_drawn_tokens_have_transformers_odds(model, shards):
    """A token's place in the ranked odds, spread over its own share, is uniform if it was drawn
    from them."""
    places, random = [[] for _ in SETTINGS], np.random.default_rng(0)
    for row in generate(model[0], shards, "--temperature=0.8", "-n", 40):
        for token, odds in odds_of_each_token(model[1], row, SETTINGS[row.record], 0.8):
            assert odds[token] > 0, "a token that is banned or filtered out was drawn"
            places[row.record].append(
                odds[odds > odds[token]].sum() + random.random() * odds[token]
            )
    for settings, found in zip(SETTINGS, places, strict=True):
        distance = np.abs(np.sort(found) - (np.arange(len(found)) + 0.5) / len(found)).max()
        # Kolmogorov's bound that chance passes once in 10^4.
        assert distance * np.sqrt(len(found)) < 2.23, settings
