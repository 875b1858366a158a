"""LoRA adapters of the tiny checkpoints, and a job that scores one row with them."""

import shutil
from pathlib import Path

import numpy as np

from support import fp8
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import llmbatch, read_rows, write_jsonl

ROW = random_tokens(40)
FILES = ("adapter_config.json", "adapter_model.safetensors")
_EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]

# A variant of variants.py, and the arguments of PEFT's LoraConfig.
CASES = {
    "patterns": (
        "llama-biases",
        {
            "target_modules": "all-linear",
            "rank_pattern": {"v_proj": 2, r"layers\.1\..*down_proj": 5},
            "alpha_pattern": {"0.self_attn.q_proj": 3, "proj": 99},
            "use_rslora": True,
            "lora_bias": True,
            "bias": "all",
            "modules_to_save": ["norm"],
        },
    ),
    "fused": ("phi4", {"target_modules": ["qkv_proj", "gate_up_proj", "down_proj", "lm_head"]}),
    "experts": (
        "mixtral",
        {
            "target_modules": ["o_proj"],
            "target_parameters": [*_EXPERTS, "mlp.gate.weight"],
            "rank_pattern": {"experts.down_proj": 2},
            "alpha_pattern": {"gate.weight": 2},
        },
    ),
    "tied-embedding": ("gemma2", {"target_modules": ["embed_tokens", "k_proj"]}),
    "fused-experts": (
        "qwen3-moe-sparse",
        {"target_modules": ["gate_proj", "up_proj", "down_proj"]},
    ),
    "gpt-oss-experts": ("gpt-oss-16-bit", {"target_parameters": _EXPERTS, "bias": "all"}),
    "transposed-experts": ("qwen3-vl-moe", {"target_modules": [], "target_parameters": _EXPERTS}),
    "one-expert-tensor": ("qwen3-moe", {"target_modules": [], "target_parameters": _EXPERTS[:1]}),
    "saved-experts": ("mixtral", {"target_modules": ["q_proj"], "modules_to_save": ["experts"]}),
    "both-ends": ("mistral", {"target_modules": ["embed_tokens", "lm_head"]}),
    "tied-head": ("llama3", {"target_modules": ["lm_head"]}),
    "saved-head": ("qwen3", {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}),
    "saved-embedding": ("qwen2", {"bias": "lora_only", "modules_to_save": ["embed_tokens"]}),
    "kept-tied": ("llama3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved-tied": ("llama3", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "hybrid": ("qwen3.5", {"target_modules": "all-linear", "modules_to_save": ["conv1d"]}),
    "hybrid-experts": ("qwen3.5-moe", {"target_modules": "all-linear"}),
    "multimodal": ("gemma3-multimodal", {"target_modules": ["q_proj", "up_proj"]}),
}
# Those that PEFT saved into EXPECTED, with its logprobs.
STORED = ["patterns", "fused", "experts", "tied-embedding"]
EXPECTED = Path(__file__).parents[1] / "e2e/expected/adapters.npz"


def write_base(folder, case):
    """In float32, in which a merge loses nothing to rounding."""

    def widen(tensors):
        tensors |= {name: fp8.Stored("float32", values) for name, values in tensors.items()}

    return write_checkpoint(folder, CASES[case][0], edit=widen)


def write_stored_adapter(folder, case):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    with np.load(EXPECTED) as arrays:
        for name in FILES:
            (folder / name).write_bytes(arrays[f"{case}/{name}"].tobytes())
    return folder


def arguments(model, *options, shards=1):
    layout = ["--device=cpu", f"--tp={shards}", f"--workers-per-device={shards}"]
    rows = write_jsonl("rows.jsonl", [{"input_ids": ROW}])
    return ["--model", model, *layout, "--store=float32", "--logprobs=all", *options, rows]


def score(model, *options, shards=1):
    shutil.rmtree("scored", ignore_errors=True)
    llmbatch(*arguments(model, "-o", "scored", *options, shards=shards))
    return read_rows("scored")
