"""A job with --lora stores the bits of a job on the model that PEFT merged."""

from dataclasses import replace

import pytest
import torch

from gpu_jobs import run_jobs
from records import random_records
from support import adapter_oracle, hybrids
from support.adapters import CASES
from support.checkpoints import write_checkpoint
from support.harness import assert_same_rows
from support.variants import VARIANTS


@pytest.mark.parametrize(
    ("case", "options"),
    [("hybrid", "--tp=1"), ("experts", "--quantization=fp8"), ("fused", "--tp=2")],
)
def test_bits_are_those_of_the_merged_model(tmp_path, case, options):
    variant = CASES[case][0]
    sizes = hybrids.GPU_SIZES if case == "hybrid" else {}
    base = write_checkpoint(tmp_path / "base", variant, head_size=64, **sizes)
    adapter = adapter_oracle.save_adapter(base, tmp_path / "lora", case)
    merged = adapter_oracle.load(base, adapter).merge_and_unload()
    merged.to(getattr(torch, VARIANTS[variant].dtype)).save_pretrained(tmp_path / "merged")
    job = (random_records(4), options, "--ignore-eos", "--max-num-seqs=8")
    jobs = run_jobs(
        {"adapted": (base, *job, f"--lora={adapter}"), "merged": (tmp_path / "merged", *job)}
    )
    adapted, expected = (jobs[name].result() for name in ("adapted", "merged"))
    # The merged folder has no tokenizer, and so its answers have no text.
    assert_same_rows(*([replace(row, json={}) for row in rows] for rows in (adapted, expected)))
