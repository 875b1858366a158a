"""What is particular to gpt-oss's files and answers. test_accuracy.py has its values."""

import json
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from support.checkpoints import TOKEN_COUNT, random_tokens, write_checkpoint, write_safetensors
from support.exports import chat, export, read_export
from support.fp8 import Stored
from support.gpt_oss import PACKED
from support.harness import assert_same_output, llmbatch, read_rows, write_jsonl
from support.model_folders import edit_json

EXPERTS = "model.layers.1.mlp.experts"
PUBLISHED = PACKED | {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
}


def run(model, *options, status=0):
    write_jsonl("in.jsonl", [{"input_ids": random_tokens(50)}])
    return llmbatch("--model", model, "--device=cpu", "in.jsonl", *options, status=status).stderr


def plan(layers, experts, *options):
    config = PUBLISHED | {"num_hidden_layers": layers, "num_local_experts": experts}
    Path("config.json").write_text(json.dumps(config))
    write_jsonl("in.jsonl", [{"prompt_token_ids": [1] * 1024, "max_tokens": 1025}])
    job = ["plan", "--json", "--model=.", "--gpu-memory=80", "in.jsonl", *options]
    return json.loads(llmbatch(*job).stdout)


def test_the_smaller_model_takes_the_bytes_of_its_files():
    """Its index gives that total. Biases and norms take twice their room on a device."""
    assert plan(24, 32)["weight_bytes"] == pytest.approx(13_761_264_768, rel=0.0015)


def test_the_larger_model_fits_one_card():
    got = plan(36, 128)
    assert (got["gpus"], got["gpu_obstacle"]) == (1, None)
    assert got["rows_at_once"] > 64


@pytest.mark.parametrize(
    ("variant", "declared"), [("gpt-oss", None), ("gpt-oss-16-bit", {"quant_method": "mxfp4"})]
)
def test_the_tensors_overrule_the_declared_quantisation(variant, declared):
    config = write_checkpoint("model", variant, intermediate_size=96) / "config.json"
    run("model", "-o", "right")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": declared})
    )
    run("model", "-o", "wrong")
    assert_same_output("wrong", "right")


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("down_proj_scales", None, "is missing"),
        ("down_proj_scales", np.ones((6, 128, 5)), "is of type BF16, but MXFP4 is stored as U8"),
        (
            "gate_up_proj_blocks",
            Stored("uint8", np.ones((6, 320, 64))),
            "is 6 x 320 x 64, but config.json makes it 6 x 320 x 4 x 16",
        ),
    ],
)
def test_packed_tensors_that_do_not_fit_are_refused_by_name(name, tensor, message):
    def edit(tensors):
        del tensors[f"{EXPERTS}.{name}"]
        if tensor is not None:
            tensors[f"{EXPERTS}.{name}"] = tensor

    said = run(write_checkpoint("model", "gpt-oss", edit=edit), status=2)
    assert f"{EXPERTS}.{name} {message}" in said


def test_an_adapter_of_packed_experts_is_refused():
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 1}))
    factors = {"lora_A.weight": np.ones((6, 160)), "lora_B.weight": np.ones((128, 6))}
    tensors = {f"base_model.model.{EXPERTS}.{end}": values for end, values in factors.items()}
    write_safetensors(Path("lora/adapter_model.safetensors"), tensors, "float32")
    said = run(write_checkpoint("model", "gpt-oss"), "--lora=lora", status=2)
    assert "cannot be merged into the MXFP4 experts of" in said


def test_an_answer_runs_through_its_channels_and_is_exported_by_them():
    """Each piece is one token. Falling biases order them, and the penalty allows no repeat."""
    thought = ["<|channel|>analysis<|message|>Hm.", "<|end|>", "<|start|>assistant"]
    call = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    answers = [
        [*thought, "<|channel|>final<|message|>Yes.", "<|return|>"],
        [*thought, call, "[1]", "<|call|>"],
        [*thought, call, "<|call|>"],
    ]
    ids = {piece: TOKEN_COUNT + i for i, piece in enumerate(dict.fromkeys(chain(*answers)))}
    model = write_checkpoint("model", "gpt-oss", vocab_size=TOKEN_COUNT + len(ids))
    added = json.loads((model / "tokenizer.json").read_text())["added_tokens"]
    added += [added[0] | {"id": token, "content": piece} for piece, token in ids.items()]
    edit_json(model / "tokenizer.json", added_tokens=added)
    edit_json(model / "config.json", eos_token_id=ids["<|return|>"])
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids["<|call|>"]]}))
    biases = [{ids[piece]: 100 - 17 * i for i, piece in enumerate(one)} for one in answers]
    write_jsonl("in.jsonl", [chat("?") | {"logit_bias": bias} for bias in biases])
    options = ["--device=cpu", "--temperature=0", "--repetition-penalty=100", "-o", "out"]
    llmbatch("--model", model, *options, "in.jsonl")

    for row, answer in zip(read_rows("out"), answers, strict=True):
        assert row.tokens[row.targets["position"]].tolist() == [ids[piece] for piece in answer]
    assert "channels that one message cannot hold" in export("chat", "out", "--skip-unfit", to="c")
    called = {"type": "function", "function": {"name": "f", "arguments": [1]}}
    assert [line["messages"][-1] for line in read_export("c")] == [
        {"role": "assistant", "thinking": "Hm.", "content": "Yes."},
        {"role": "assistant", "thinking": "Hm.", "tool_calls": [called]},
    ]
