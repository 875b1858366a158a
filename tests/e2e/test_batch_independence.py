"""A row's values are the same bit for bit, however the rows are put together."""

import pytest

from support.checkpoints import random_tokens, rows_with_shared_prefixes, write_checkpoint
from support.harness import assert_same_output, assert_same_rows, llmbatch, read_rows, write_jsonl

ALONE = ["--max-num-seqs=1", "--no-prefix-sharing"]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    model = write_checkpoint(folder / "model", "qwen2-window")
    inputs = write_jsonl(folder / "in.jsonl", rows_with_shared_prefixes())
    stored = ["--store=float32", "--draws=7", "--kd-temperatures=2"]
    return ["--model", model, "--device=cpu", "--threads=1", *stored, inputs]


@pytest.fixture(scope="module")
def rows_run_alone(job, tmp_path_factory):
    output = tmp_path_factory.mktemp("alone") / "out"
    llmbatch(*job, *ALONE, "-o", output)
    return read_rows(output)


@pytest.mark.parametrize(
    "options",
    [
        "",
        "--no-prefix-sharing",
        "--max-num-seqs=3",
        "--max-num-seqs=5 --refill",
        "--max-num-seqs=8 --max-num-batched-tokens=33",
        "--max-num-seqs=4 --max-num-batched-tokens=65 --refill --part-rows=3",
        pytest.param("--threads=3", marks=pytest.mark.threads),
        pytest.param("--workers-per-device=3 --part-rows=2", marks=pytest.mark.threads),
    ],
)
def test_batching_changes_no_bit(job, rows_run_alone, options):
    llmbatch(*job, *options.split(), "-o", "out")
    assert_same_rows(read_rows("out"), rows_run_alone)


def test_batching_changes_no_bit_at_four_shards(job):
    llmbatch(*job, "--tp=4", "--workers-per-device=4", "--max-num-seqs=4", "--refill", "-o", "few")
    llmbatch(*job, "--tp=4", "--no-prefix-sharing", "-o", "all", ranks=4)
    assert_same_rows(read_rows("few"), read_rows("all"))


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("mixtral", "--quantization=fp8"),
        pytest.param("qwen3-moe", "--tp=2 --workers-per-device=2", marks=pytest.mark.threads),
        ("gemma2", "--tp=2 --workers-per-device=2"),
        ("gemma3", ""),
        pytest.param("glm4.7-flash", "--tp=2 --workers-per-device=2", marks=pytest.mark.threads),
        ("gpt-oss", ""),
        pytest.param("qwen3.5", "", marks=pytest.mark.threads),
        ("fp8-uneven-blocks", "--tp=4 --workers-per-device=4"),
    ],
)
def test_batching_changes_no_bit_in_other_kinds_of_layer(variant, settings):
    job = ["--model", write_checkpoint("model", variant), "--device=cpu", "--store=float32"]
    job += [*settings.split(), write_jsonl("in.jsonl", rows_with_shared_prefixes())]
    llmbatch(*job, *ALONE, "--threads=1", "-o", "alone")
    llmbatch(*job, "--max-num-batched-tokens=4096", "--no-prefix-sharing", "-o", "whole")
    llmbatch(*job, "--max-num-batched-tokens=33", "--refill", "--threads=3", "-o", "cut")
    assert_same_output("whole", "alone")
    assert_same_output("cut", "alone")


def test_a_full_batch_of_longest_rows_fits_the_plan():
    model = write_checkpoint("model", vocab_size=1500, max_position_embeddings=192)
    prompts = [{"prompt_token_ids": random_tokens(188, seed)} for seed in range(8)]
    scored = [{"input_ids": random_tokens(192, seed)} for seed in range(8, 16)]
    llmbatch(
        *("--model", model, "--device=cpu", "--logprobs=1024", "--targets=all"),
        *("--max-num-seqs=8", "--ignore-eos", write_jsonl("in.jsonl", prompts + scored)),
    )
    shapes = [row.targets["top_ids"].shape for row in read_rows("in.logprobs")]
    assert shapes == [(191, 1024)] * 16
    llmbatch("verify", "in.logprobs")


def test_a_recurrent_model_computes_a_common_start_once():
    system, rows = random_tokens(256), 20
    chats = [{"prompt_token_ids": system + random_tokens(65, seed + 1)} for seed in range(rows)]
    both = [chat | {"n": 5} for chat in chats[: rows // 5]]
    job = ["--model", write_checkpoint("model", "qwen3.5"), "--device=cpu", "--max-tokens=3"]
    for name, records in {"chats": chats, "both": both}.items():
        inputs = write_jsonl(f"{name}.jsonl", records)
        log = llmbatch(*job, inputs, "-o", name).stderr
        # Each row feeds its own last token, which predicts its first target.
        computed = len(system) + 64 * len(records) + rows
        share = 1 - computed / (rows * (len(system) + 65))
        assert f"{share:.0%} of the given tokens were shared prefixes" in log
        llmbatch(*job, inputs, "--no-prefix-sharing", "-o", f"{name}-unshared")
        assert_same_output(name, f"{name}-unshared")
