"""Models that cannot be run exactly are refused by name, before any output exists."""

import json
from pathlib import Path

import numpy as np
import pytest

from checkpoints import write_checkpoint
from harness import assert_same_output, llmbatch, read_rows, write_jsonl
from small_jobs import only_error


@pytest.fixture(autouse=True)
def _row():
    write_jsonl("in.jsonl", [{"input_ids": [5, 6, 7, 8]}])


def refusal(model, command="plan"):
    return only_error(llmbatch(*command.split(), "--model", model, "in.jsonl", status=2).stderr)


def with_config(**settings):
    path = write_checkpoint("model", "llama2") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return "model"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type 'dynamic'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type 'longrope'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "'low_freq_factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"hidden_size": "64"}, "'hidden_size' must be"),
        ({"num_key_value_heads": 3}, "cannot share 3"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"intermediate_size": 96}, "gate_proj.weight is 104 x 64"),
        ({"num_hidden_layers": 3}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
    ],
)
def test_a_config_that_we_cannot_honour(settings, message):
    assert message in refusal(with_config(**settings))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: data[:100], "cut short"),
        (lambda data: b"", "empty"),
        (lambda data: data + b"\0", "bytes after its last tensor"),
        (lambda data: data.replace(b'"F16"', b'"I16"', 1), "of type I16"),
        (lambda data: data.replace(b'"F16"', b'"F32"', 1), "offsets do not match"),
        (lambda data: data.replace(b"{", b"[", 1), "header is damaged"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file(damage, message):
    path = write_checkpoint("model", "llama2") / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert message in refusal("model")


def test_missing_files_refuse_the_job_itself():
    model = write_checkpoint("model", "mistral")
    (model / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors" in refusal(model, "--device cpu")
    (model / "model.safetensors.index.json").unlink()
    assert "saved as safetensors" in refusal(model, "--device cpu")
    assert not Path("in.logprobs").exists()


def test_stored_rope_frequencies_and_a_trainers_extra_head_change_nothing():
    extra = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8),
        "v_head.weight": np.ones(4),
    }
    write_checkpoint("plain", "llama2")
    write_checkpoint("extra", "llama2", edit=lambda tensors: tensors.update(extra))
    for model in ("plain", "extra"):
        llmbatch("--model", model, "--device=cpu", "in.jsonl", "-o", f"{model}.out")
    assert_same_output("extra.out", "plain.out")


def test_dummy_weights_need_only_a_config_and_do_not_depend_on_the_shards():
    Path("bare").mkdir()
    (write_checkpoint("model", "qwen2") / "config.json").rename("bare/config.json")
    job = ["--model=bare", "--load-format=dummy", "--device=cpu", "--logprobs=all", "in.jsonl"]
    for shards in (1, 4):
        llmbatch(
            *job, "--store=float32", "--tp", shards, "--workers-per-device", shards, "-o", shards
        )
    one, four = (read_rows(name)[0].targets["logprobs"] for name in "14")
    assert one.std() > 0.1
    np.testing.assert_allclose(four, one, atol=1e-4)
    assert json.loads(Path("1/manifest.json").read_text())["model"]["dummy"]
