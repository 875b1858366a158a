"""Measures how near a model's activations come to the greatest float16, with Transformers.

llmbatch holds in 16 bits what goes into a GEMM, and most of what comes out. What is added to the
residual stays in float32, unless tensor shards must exchange it. The logits always do.
"""

import argparse
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers

from common.chat_prompts import TEACHER

ROOT = Path(__file__).resolve().parents[2]
TEXTS = ["README.md", "src/engine/batch.c"]
ADDENDS = ("o_proj", "down_proj")
ALWAYS, IN_SHARDS = "on one GPU", "in tensor shards"

Peaks = dict[str, tuple[float, str]]


def watch(
    peaks: Peaks, name: str, _: object, inputs: tuple[torch.Tensor], output: torch.Tensor
) -> None:
    def note(cases: list[str], values: torch.Tensor, side: str) -> None:
        for case in cases:
            peaks[case] = max(peaks[case], (values.abs().max().item(), f"{side} of {name}"))

    note([ALWAYS, IN_SHARDS], inputs[0], "input")
    if name.endswith(ADDENDS):
        note([IN_SHARDS], output, "output")
    elif name != "lm_head":
        note([ALWAYS, IN_SHARDS], output, "output")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=TEACHER, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=512, help="of each text; default: 512")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    peaks: Peaks = defaultdict(lambda: (0.0, ""))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(partial(watch, peaks, name))
    texts = [(ROOT / name).read_text(encoding="utf-8") for name in TEXTS]
    chat = [{"role": "user", "content": texts[0]}]
    texts.append(str(tokenizer.apply_chat_template(chat, tokenize=False)))
    with torch.no_grad():
        for text in texts:
            model(tokenizer(text, return_tensors="pt").input_ids[:, : arguments.tokens])
    for case, (peak, where) in peaks.items():
        headroom = torch.finfo(torch.float16).max / peak
        print(f"{case}: {peak:,.0f} in the {where}, a headroom of {headroom:.1f} times")


if __name__ == "__main__":
    main()
