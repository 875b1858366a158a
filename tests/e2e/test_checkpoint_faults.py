"""Models that cannot be run exactly are refused by name, before any output exists."""

import json
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import write_checkpoint
from support.harness import assert_same_output, llmbatch, read_rows, run, write_jsonl
from support.small_jobs import gpus, mock_events, on_mock_gpus, only_error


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
        ({"model_type": "deepseek_v2", "architectures": None}, "'deepseek_v2') is not supported"),
        ({"model_type": "gemma3", "architectures": None}, "'text_config' must be an object"),
        (
            {"model_type": "mixtral", "architectures": None, "num_local_experts": 1},
            "2 of 1 experts",
        ),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "only for gpt-oss"),
        ({"quantization_config": {"quant_algo": "NVFP4"}}, "NVFP4"),
        ({"compression_config": {"config_groups": {"0": {"weights": {"num_bits": 4}}}}}, "int4"),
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
    ("variant", "key", "published", "other"),
    [
        ("gpt-oss", "swiglu_limit", 7.0, 5),
        ("gpt-oss", "swiglu_alpha", 1.702, 1),
        ("qwen3.5", "output_gate_type", "swish", "sigmoid"),
        ("qwen3.5", "hidden_act", "silu", "gelu_pytorch_tanh"),
        ("fp8-minimax-m2", "scoring_func", "sigmoid", "softmax"),
    ],
)
def test_a_setting_that_runs_only_as_published(variant, key, published, other):
    llmbatch("plan", "--model", write_checkpoint("model", variant, **{key: published}), "in.jsonl")
    assert f"'{key}' must be" in refusal(write_checkpoint("model", variant, **{key: other}))


def test_a_text_model_may_keep_the_class_of_its_multimodal_one():
    """Pruned copies of Qwen3.5 are published so, and Transformers goes by model_type."""
    classes = ["Qwen3_5MoeForConditionalGeneration"]
    model = write_checkpoint("model", "qwen3.5-moe", architectures=classes)
    plan = json.loads(llmbatch("plan", "--json", "--model", model, "in.jsonl").stdout)
    assert plan["architecture"] == "Qwen3_5MoeForCausalLM"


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


@pytest.mark.parametrize(
    ("variant", "name", "message"),
    [
        ("mixtral", "block_sparse_moe.experts.7.w3.weight", "experts.7.w3.weight is missing"),
        ("fp8-channels", "mlp.up_proj.weight_scale", "up_proj.weight is FP8, but has neither"),
    ],
)
def test_a_missing_expert_or_scale(variant, name, message):
    write_checkpoint("model", variant, edit=lambda tensors: tensors.pop(f"model.layers.1.{name}"))
    assert message in refusal("model")


def test_scales_that_contradict_the_declared_blocks():
    declared = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    write_checkpoint("model", "fp8-uneven-blocks", quantization_config=declared)
    assert "for each block of a size that config.json gives" in refusal("model")


@pytest.mark.parametrize(
    ("settings", "option", "lacking"),
    [
        ({"head_dim": 96}, "auto", "attention heads of 96"),
        ({"hidden_size": 100}, "auto", "a hidden size of 100"),
        ({"hidden_size": 72}, "fp8", "a hidden size of 72"),
    ],
)
def test_a_gpu_refuses_what_only_the_cpu_runs(settings, option, lacking):
    model = write_checkpoint("model", "qwen3", head_size=64, **settings)
    job = ["--model", model, "--quantization", option, "in.jsonl"]
    stderr = run(on_mock_gpus(*job), env=gpus(2, "real-kernels"), status=2).stderr
    assert not mock_events(stderr, "loading")
    assert not Path("in.logprobs").exists()
    for said in (only_error(stderr), llmbatch("plan", *job).stdout):
        assert f"no kernels for {lacking}" in said
        assert "the CPU runs this job" in said


def test_a_gpu_refuses_recurrent_layers_by_name():
    job = ["--model", write_checkpoint("model", "qwen3.5", head_size=64), "in.jsonl"]
    stderr = run(on_mock_gpus(*job), env=gpus(1, "real-kernels"), status=2).stderr
    assert "no kernels for Gated DeltaNet with heads of 12 x 20" in only_error(stderr)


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


@pytest.mark.parametrize("body", ["model.language_model.", "model.language_model.model."])
def test_the_newer_names_of_a_multimodal_gemma_change_nothing(body):
    def rename(tensors):
        for name in list(tensors):
            newer = "model." + name.replace("language_model.model.", body.removeprefix("model."))
            tensors[newer] = tensors.pop(name)
        assert f"{body}norm.weight" in tensors

    write_checkpoint("old", "gemma3-multimodal")
    write_checkpoint("new", "gemma3-multimodal", edit=rename)
    for model in ("old", "new"):
        llmbatch("--model", model, "--device=cpu", "in.jsonl", "-o", f"{model}.out")
    assert_same_output("new.out", "old.out")


@pytest.mark.parametrize("variant", ["qwen2", "fp8-uneven-blocks", "gpt-oss"])
def test_dummy_weights_need_only_a_config_and_do_not_depend_on_the_shards(variant):
    Path("bare").mkdir()
    (write_checkpoint("model", variant) / "config.json").rename("bare/config.json")
    job = ["--model=bare", "--load-format=dummy", "--device=cpu", "--logprobs=all", "in.jsonl"]
    for shards in (1, 4):
        llmbatch(
            *job, "--store=float32", "--tp", shards, "--workers-per-device", shards, "-o", shards
        )
    one, four = (read_rows(name)[0].targets["logprobs"] for name in "14")
    assert one.std() > 0.1
    np.testing.assert_allclose(four, one, atol=1e-4)
    assert json.loads(Path("1/manifest.json").read_text())["model"]["dummy"]
