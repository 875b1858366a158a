"""Pipeline stages over NCCL store what one GPU does."""

import pytest

from gpu_jobs import run_jobs
from records import random_records
from shapes import write_variant
from support import hybrids
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import assert_same_rows


@pytest.mark.parametrize(
    ("variant", "stages", "shards"),
    [
        ("llama3", 4, 1),
        ("qwen3.5", 3, 1),
        ("qwen3-moe", 2, 1),
        ("gemma3", 2, 2),
        ("fp8-deepseek-v3", 2, 1),
    ],
)
def test_stages_change_no_bit(tmp_path, variant, stages, shards):
    if variant == "qwen3.5":
        write_checkpoint(tmp_path, variant, head_size=256, **hybrids.GPU_SIZES)
    else:
        write_variant(tmp_path, variant, 128)
    job = (tmp_path, random_records(6), "--targets=all", "--ignore-eos", f"--tp={shards}")
    job += ("--max-num-seqs=32",)
    done = run_jobs({"whole": job, "cut": (*job, f"--pp={stages}", "--max-num-batched-tokens=128")})
    assert_same_rows(done["cut"].result(), done["whole"].result())


@pytest.mark.parametrize(("variant", "head_size"), [("gemma3", 128), ("gemma4-moe", 256)])
def test_shards_that_divide_their_rows_hand_all_of_them_on(tmp_path, variant, head_size):
    """Short steps take a plain all-reduce. The long one is cut into halves, and ends unevenly."""
    write_variant(tmp_path, variant, head_size)
    records = [{"input_ids": random_tokens(422, seed)} for seed in range(5)]
    job = (tmp_path, records, "--tp=2")
    done = run_jobs({"short": (*job, "--max-num-batched-tokens=1000"), "long": (*job, "--pp=2")})
    assert_same_rows(done["long"].result(), done["short"].result())
