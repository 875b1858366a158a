"""--lora against PEFT as it runs here."""

import peft
import pytest
import safetensors.torch
import torch

from support import adapter_oracle
from support.accuracy import assert_accurate
from support.adapters import CASES, score, write_base
from support.checkpoints import write_checkpoint
from support.harness import assert_same_rows
from support.random_weights import make_tensors
from support.variants import VARIANTS, make_config


def assert_as_peft(base, adapter):
    expected = adapter_oracle.expect(adapter_oracle.load(base, adapter))
    for shards in (1, 3):
        assert_accurate(*score(base, "--lora", adapter, shards=shards), expected)


@pytest.mark.parametrize("case", CASES)
def test_logprobs_are_those_of_the_unmerged_adapter(case):
    base = write_base("base", case)
    assert_as_peft(base, adapter_oracle.save_adapter(base, "lora", case))


@pytest.mark.parametrize("case", ["experts", "fused-experts"])
def test_an_adapter_for_each_expert_as_under_transformers_4(case):
    config, pairs = make_config(CASES[case][0]), {}
    torch.manual_seed(0)
    for name, values in make_tensors(config).items():
        if ".experts." in name:
            module = "base_model.model." + name.removesuffix(".weight")
            pairs[f"{module}.lora_A.weight"] = adapter_oracle.few_bits(3, values.shape[1])
            pairs[f"{module}.lora_B.weight"] = adapter_oracle.few_bits(values.shape[0], 3)
    targets = sorted({name.split(".")[-3] for name in pairs})
    peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets).save_pretrained("lora")
    safetensors.torch.save_file(pairs, "lora/adapter_model.safetensors")
    assert_as_peft(write_base("base", case), "lora")


@pytest.mark.parametrize("quantization", ["auto", "fp8"])
@pytest.mark.parametrize("case", ["patterns", "fused", "experts", "both-ends"])
def test_bits_are_those_of_the_model_that_peft_merged(case, quantization):
    variant = CASES[case][0]
    # Wide enough for several runs of columns and several bands of rows.
    base = write_checkpoint("base", variant, intermediate_size=300)
    adapter = adapter_oracle.save_adapter(base, "lora", case)
    merged = adapter_oracle.load(base, adapter).merge_and_unload()
    merged.to(getattr(torch, VARIANTS[variant].dtype)).save_pretrained("merged")
    options = [f"--quantization={quantization}", "--threads=2"]
    assert_same_rows(
        score(base, "--lora", adapter, *options, shards=2), score("merged", *options, shards=2)
    )
