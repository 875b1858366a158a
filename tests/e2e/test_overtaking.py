"""A long answer keeps no later part from being published, so that a kill does not lose them."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import random_tokens, write_checkpoint
from support.harness import (
    assert_same_output,
    command,
    llmbatch,
    part_paths,
    read_rejects,
    run,
    started,
    tool,
    write_jsonl,
)
from support.small_jobs import only_error, wait_for_parts

POISON = 9
BATCHES = pytest.mark.parametrize("batch", [[], ["--refill"]], ids=["static", "refill"])


def prompts(lengths):
    """None is a line that is rejected, and 0 a row that is only scored."""

    def record(number, length):
        tokens = random_tokens(5, number, limit=POISON)
        if length is None:
            return {}
        return (
            {"prompt_token_ids": tokens, "max_tokens": length} if length else {"input_ids": tokens}
        )

    return [record(number, length) for number, length in enumerate(lengths)]


def job_of(records, model=None):
    model = model or write_checkpoint("model", "qwen3", max_position_embeddings=32768)
    job = ["--model", model, write_jsonl("in.jsonl", records), "--part-rows=2", "--logprobs=1"]
    return [*job, "--ignore-eos", "--max-reject-fraction=1"]


@BATCHES
def test_a_kill_loses_only_the_parts_of_answers_under_way(batch):
    """On a simulated GPU, on which the long answers would take minutes."""
    model = write_checkpoint("model", "qwen3", head_size=64, max_position_embeddings=32768)
    job = job_of(prompts([2, 30_000, 3, 2, None, 0, 30_000, 1, 4, 2]), model)
    card = {"TIMED_GPU": "8 1 1e-9 1e-9 1e-9 100"}
    with started(command(*job, *batch, "-o", "out", program=tool("timed_gpu")), env=card) as first:
        wait_for_parts("out", 3)
        first.kill()
    assert [path.name for path in part_paths("out")] == [f"part-00000{n}.h5" for n in (1, 2, 4)]
    card = {"TIMED_GPU": "8 1 1e-9 1e-9 1e-9 1e9"}
    log = run(command(*job, *batch, "-o", "out", program=tool("timed_gpu")), env=card).stderr
    assert "of which 2 to do" in log
    assert json.loads(Path("out/_SUCCESS").read_text())["targets"] == 60_000 + 14 + 4


@pytest.mark.threads
@BATCHES
def test_parts_are_the_same_in_whatever_order_they_end(batch):
    lengths = np.random.default_rng(0).choice([None, 0, 1, 2, 5, 9, 40], 60).tolist()
    job = [*job_of(prompts([3, 90, *lengths])), "--device=cpu"]
    llmbatch(*job, "--max-num-seqs=1", "-o", "in-order")
    log = llmbatch(*job, "--max-num-seqs=12", *batch, "-o", "out").stderr
    assert "in 31 parts" in log
    assert_same_output("out", "in-order")
    llmbatch("verify", "out", "--max-reject-fraction=1")


@pytest.fixture
def poisoned():
    """A model in which one token makes every later logit NaN, and which never draws it."""

    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON, 0] = np.nan
        tensors["lm_head.weight"][POISON] = 0

    return write_checkpoint("poisoned", "llama2", edit=poison)


def test_rejects_for_nan_do_not_overtake_the_verdict_on_the_model(poisoned):
    records = prompts([40, 1]) + [{"input_ids": [POISON, 5]}] * 100
    job = [*job_of(records, poisoned), "--device=cpu", "--temperature=0", "--refill"]
    log = llmbatch(*job, "--max-num-seqs=4", "-o", "out", status=1).stderr
    assert "NaN or infinite logits" in only_error(log)
    assert {path.name for path in part_paths("out")} <= {"part-000000.h5"}


def test_sound_parts_that_overtook_still_clear_the_model(poisoned):
    """Once they have gone, the records with NaN that lay between them stand in a row."""
    records = prompts([60, 1]) + ([{"input_ids": [POISON, 5]}] * 2 + prompts([0] * 4)) * 8
    job = [*job_of(records, poisoned), "--device=cpu", "--temperature=0", "--refill"]
    llmbatch(*job, "--max-num-seqs=4", "-o", "out")
    assert len(read_rejects("out")) == 16
