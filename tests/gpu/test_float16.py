"""A number that float16 cannot hold costs its record, wherever it arises, and is never stored."""

import numpy as np
import pytest

from gpu_jobs import DEVICE, DRY_RUN, run_job
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import llmbatch, read_rejects, read_rows, write_jsonl

# Weights that still fit, and whose products do not.
GREATEST_WEIGHT = 60000
PLACES = [
    "model.layers.0.self_attn.q_proj",
    "model.layers.0.self_attn.k_proj",
    "model.layers.0.self_attn.v_proj",
    "model.layers.0.post_attention_layernorm",
    "model.layers.0.mlp.gate_proj",
    "model.layers.0.mlp.up_proj",
    "model.norm",
]


@pytest.mark.skipif(DRY_RUN, reason="the CPU computes in float32")
@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_is_a_reject_that_names_its_cause(place):
    def enlarge(tensors):
        weights = tensors[f"{place}.weight"]
        weights[...] = np.sign(weights) * GREATEST_WEIGHT

    model = write_checkpoint("model", "llama3", head_size=128, edit=enlarge).resolve()
    records = [{"input_ids": random_tokens(40)}]
    assert len(run_job(model, records, "--dtype=bfloat16")) == 1
    job = ["--model", model, f"--device={DEVICE}", "--dtype=float16", "--max-model-len=64"]
    llmbatch(*job, "-o", "out", write_jsonl("in.jsonl", records), status=3)
    [reject] = read_rejects("out")
    assert "float16 may have overflowed" in reject["reason"]
    assert read_rows("out") == []
