"""Every stored value, for every family and feature, against values that Transformers gave."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.accuracy import Expected, assert_accurate
from support.checkpoints import FIRST_BYTE, VARIANTS, random_tokens, write_checkpoint
from support.harness import llmbatch, read_rows, write_jsonl

EXPECTED = Path(__file__).with_name("expected") / "logprobs.npz"
# The scored row fills four cache blocks, and the generated one crosses into its third.
SCORED, PROMPT, GENERATED = random_tokens(210), random_tokens(122, seed=1), 12
# The variants that also run with --quantization fp8.
ROUNDED = ["llama-biases", "mixtral-fused", "gemma2"]
# And with --kv-cache-dtype fp8.
ROUNDED_CACHE = ["qwen2-window", "gemma2"]
SUFFIXES = {"--quantization=fp8": ".fp8", "--kv-cache-dtype=fp8": ".fp8-cache"}


def expected_rows(variant):
    with np.load(EXPECTED) as arrays:
        return [Expected(*(arrays[f"{variant}/{r}/{f}"] for f in Expected._fields)) for r in (0, 1)]


def run_rows(variant, *options, ranks=None):
    records = [{"input_ids": SCORED}, {"prompt_token_ids": PROMPT, "max_tokens": GENERATED}]
    llmbatch(
        *("--model", write_checkpoint("model", variant), "--device=cpu", "--threads=1"),
        *("--temperature=0", "--ignore-eos", "--max-num-batched-tokens=90", *options),
        write_jsonl("rows.jsonl", records),
        ranks=ranks,
    )
    expected = expected_rows(variant + "".join(SUFFIXES.get(option, "") for option in options))
    return zip(read_rows("rows.logprobs"), expected, strict=True)


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("variant", ["llama3", "gemma2", "mixtral", "qwen3.5"])
def test_top_entries_match_transformers(variant, shards):
    """Here the shards are ranks. tests/reference does this for the other families."""
    options = ["--store=float32", "--logprobs=20", f"--tp={shards}"]
    for row, expected in run_rows(variant, *options, ranks=shards if shards > 1 else None):
        assert row.targets["top_ids"].shape[1] == 20
        assert_accurate(row, expected)


@pytest.mark.parametrize(
    ("variant", "shards"),
    [(name, n) for name, one in VARIANTS.items() for n in ([1, 2, 4] if one.scheme else [1, 4])],
)
def test_whole_distributions_match_transformers(variant, shards):
    """Here the shards are threads of one rank. tests/reference has two shards, but not for FP8."""
    layout = [f"--tp={shards}", f"--workers-per-device={shards}"]
    for row, expected in run_rows(variant, "--store=float32", "--logprobs=all", *layout):
        assert "top_ids" not in row.targets
        assert_accurate(row, expected)


@pytest.mark.parametrize("shards", [1, 2, 4])
@pytest.mark.parametrize("variant", ROUNDED)
def test_weights_rounded_at_load_match_those_that_pytorch_rounded_whole(variant, shards):
    layout = [f"--tp={shards}", f"--workers-per-device={shards}"]
    for row, expected in run_rows(variant, "--store=float32", "--quantization=fp8", *layout):
        assert_accurate(row, expected)


@pytest.mark.parametrize("shards", [1, 4])
@pytest.mark.parametrize("variant", ROUNDED_CACHE)
def test_an_fp8_cache_matches_keys_and_values_that_pytorch_rounded(variant, shards):
    """A number at a tie may round the other way after another order of summation, and move a few
    values by more than TOLERANCE. So the mean error is held against what the rounding changes."""
    rounded, exact = (expected_rows(name)[0].logprob for name in (f"{variant}.fp8-cache", variant))
    effect = np.abs(rounded - exact).mean()
    layout = [f"--tp={shards}", f"--workers-per-device={shards}"]
    for row, expected in run_rows(variant, "--store=float32", "--kv-cache-dtype=fp8", *layout):
        np.testing.assert_array_equal(row.tokens, expected.tokens)
        for name in ("logprob", "entropy"):
            assert np.abs(row.targets[name] - getattr(expected, name)).mean() < effect / 50


@pytest.mark.parametrize("count", [1, 100, 260])
def test_a_shard_may_have_fewer_ids_than_are_stored(count):
    options = ["--store=float32", f"--logprobs={count}", "--tp=4", "--workers-per-device=2"]
    for row, expected in run_rows("llama3", *options, ranks=2):
        assert row.targets["top_ids"].shape[1] == count
        assert_accurate(row, expected)


def test_float16_storage_only_rounds():
    exact = [row for row, _ in run_rows("qwen3", "--store=float32")]
    for (row, _), exact_row in zip(run_rows("qwen3", "--overwrite"), exact, strict=True):
        rounded = {"top_logprobs": exact_row.targets["top_logprobs"].astype(np.float16)}
        for name, values in (exact_row.targets | rounded).items():
            np.testing.assert_array_equal(row.targets[name], values, name, strict=True)


def test_a_chat_and_its_rendered_text_both_start_with_one_bos():
    """As in Llama 3, both the template and the tokenizer would add it."""
    model, bos = write_checkpoint("model"), "<|endoftext|>"
    text = {"Sequence": {"id": "A", "type_id": 0}}
    add_bos = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": bos, "type_id": 0}}, text],
        "pair": [text],
        "special_tokens": {bos: {"id": bos, "ids": [0], "tokens": [bos]}},
    }
    for name, members in [
        ("tokenizer.json", {"post_processor": add_bos}),
        ("tokenizer_config.json", {"bos_token": bos}),
    ]:
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | members))
    (model / "chat_template.jinja").write_text("{{ bos_token }}{{ messages[0].content }}")
    records = [
        {"prompt": prompt} for prompt in ([{"role": "user", "content": "!"}], bos + "!", "!")
    ]
    llmbatch("--model", model, "--device=cpu", "--max-tokens=1", write_jsonl("in.jsonl", records))
    assert [row.tokens[:-1].tolist() for row in read_rows("in.logprobs")] == [[0, FIRST_BYTE]] * 3
