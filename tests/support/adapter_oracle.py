"""What PEFT saves and computes. Only the tests that may use PyTorch import this."""

import warnings

import peft
import torch

from support import oracle
from support.accuracy import Expected
from support.adapters import CASES, ROW


def few_bits(*shape):
    """Sums of products of these are exact in float32, in any order."""
    return torch.randint(-8, 9, shape) / 64


def save_adapter(base, folder, case, **saving):
    with warnings.catch_warnings(action="ignore"):  # of tied weights and saved embeddings
        config = peft.LoraConfig(r=3, lora_alpha=5, **CASES[case][1])
        model = peft.get_peft_model(oracle.load(base), config)
        torch.manual_seed(0)
        for name, values in model.named_parameters():
            if values.requires_grad:
                values.data.mul_("lora_" not in name).add_(few_bits(*values.shape))
        model.peft_config["default"].base_model_name_or_path = None
        model.save_pretrained(folder, **saving)
    return folder


def load(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return peft.PeftModel.from_pretrained(oracle.load(base), adapter)


def expect(model):
    logprobs = oracle.distributions(model, ROW).numpy()
    return Expected.from_distributions(ROW, logprobs, [0, len(logprobs) - 1])
