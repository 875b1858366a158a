"""Which tokens are drawn, and that the way of drawing them never changes what is stored."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.harness import assert_same_rows, llmbatch, read_rows, write_jsonl

EXPECTED = Path(__file__).with_name("expected") / "logprobs.npz"
VARIANT, PROMPT, DRAWS = "llama2", [40], 1500
SETTINGS = [
    {},
    {"temperature": 0.6},
    {"temperature": 1.7},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.15},
    {"temperature": 2.0, "top_p": 0.4},
    {"temperature": 2.0, "min_p": 0.4},
    {"temperature": 1.5, "top_k": 12, "top_p": 0.75},
    {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.3},
]


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), VARIANT)

    def rows(records, *options, ranks=None):
        folder = tmp_path_factory.mktemp("job")
        common = ["--model", model, "--device=cpu", "--threads=1", "--store=float32"]
        inputs = write_jsonl(folder / "in.jsonl", records)
        llmbatch(*common, "--ignore-eos", *options, inputs, ranks=ranks, cwd=folder)
        return read_rows(folder / "in.logprobs")

    return rows


def first_draws(generate, count, *options, ranks=None):
    """For each of SETTINGS, the tokens that `count` completions begin with."""
    records = [{"prompt_token_ids": PROMPT} | settings for settings in SETTINGS]
    rows = generate(records, "--max-tokens=1", "--logprobs=1", "-n", count, *options, ranks=ranks)
    assert [row.sample for row in rows] == list(range(count)) * len(SETTINGS)
    return np.array([row.tokens[-1] for row in rows]).reshape(len(SETTINGS), count)


@pytest.fixture(scope="module")
def draws(generate):
    return first_draws(generate, DRAWS)


@pytest.mark.parametrize("case", range(len(SETTINGS)), ids=[str(s) for s in SETTINGS])
def test_frequencies_match_transformers(draws, case):
    with np.load(EXPECTED) as arrays:
        expected = arrays["sampling"][case] * DRAWS
    counts = np.bincount(draws[case], minlength=len(expected))
    assert not counts[expected == 0].any(), "a token that the filters remove was drawn"
    assert counts[expected > 12].all(), "a token that the filters keep was never drawn"
    # Pearson's test, with the rare tokens in one bin and a bound that chance passes once in 10^5.
    bins = np.where(expected < 5, 0, np.arange(len(expected)) + 1)
    counts, expected = np.bincount(bins, counts), np.bincount(bins, expected)
    counts, expected = counts[expected > 0], expected[expected > 0]
    spread = 2 / (9 * (len(expected) - 1))
    bound = (len(expected) - 1) * (1 - spread + 4.3 * np.sqrt(spread)) ** 3
    assert ((counts - expected) ** 2 / expected).sum() < bound


@pytest.mark.parametrize("shards", [2, 4])
def test_shards_draw_the_same_tokens(generate, draws, shards):
    sharded = first_draws(generate, 100, f"--tp={shards}", ranks=shards)
    np.testing.assert_array_equal(sharded, draws[:, :100])


def test_options_sample_as_a_records_own_settings_do(generate):
    settings = SETTINGS[-1] | {"seed": 7, "n": 3, "max_tokens": 9}
    flags = [f"--{name.replace('_', '-')}={settings[name]}" for name in settings if name != "n"]
    record = {"prompt_token_ids": PROMPT}
    assert_same_rows(generate([record | settings]), generate([record], "-n", 3, *flags))


def test_seed_record_and_completion_each_change_the_draws(generate):
    records = [{"prompt_token_ids": PROMPT}] * 2
    runs = [generate(records, "--max-tokens=12", "-n", 2, "--seed", seed) for seed in (0, 1, 0)]
    assert_same_rows(runs[0], runs[2])
    assert len({tuple(row.tokens) for row in runs[0] + runs[1]}) == 8


def test_each_position_has_its_own_draw(generate):
    """So hot that all tokens are alike: only fresh noise can make the next token differ."""
    (row,) = generate([{"prompt_token_ids": PROMPT}], "--max-tokens=40", "--temperature=100")
    assert len(set(row.tokens)) > 30


def test_sampling_does_not_change_the_stored_distribution(generate):
    ways = [{"temperature": 0}, {"temperature": 0.7}, {"top_p": 0.5}, {"top_k": 2}, {"min_p": 0.5}]
    rows = generate([{"prompt_token_ids": PROMPT} | way for way in ways], "--max-tokens=1")
    assert len(rows) == len(ways)
    for row in rows:
        for name in ("top_ids", "top_logprobs", "tail_logprob", "entropy"):
            np.testing.assert_array_equal(row.targets[name], rows[0].targets[name], name)
        drawn = row.targets["top_ids"] == row.tokens[-1]
        assert row.targets["logprob"].tolist() == row.targets["top_logprobs"][drawn].tolist()


def test_fewer_entries_are_a_prefix_of_more(generate):
    records = [{"input_ids": random_tokens(40)}, {"prompt_token_ids": PROMPT, "max_tokens": 8}]
    few, many = (generate(records, "--logprobs", count) for count in (4, 20))

    def first_four(row):
        top = {name: row.targets[name][:, :4].copy() for name in ("top_ids", "top_logprobs")}
        rest = {name: row.targets[name] for name in ("position", "logprob", "entropy")}
        return replace(row, targets=top | rest)

    assert_same_rows([first_four(row) for row in few], [first_four(row) for row in many])
    assert all(len(set(ids)) == 20 for row in many for ids in row.targets["top_ids"])
