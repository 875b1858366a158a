"""Measures how far FP8 weights and an FP8 KV cache move a model's distributions, on the CPU.

The unrounded model answers some prompts, and the rounded one scores those answers. For scale, so
does Transformers in bfloat16. Hopper also rounds each token's input to every product, which
Transformers emulates here. Divergences are exact, in nats, from the unrounded model in float32.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import transformers

from common.chat_prompts import TEACHER
from common.stored_rows import rows

FP8_MAXIMUM = 448
ROUNDINGS = {
    "--kv-cache-dtype fp8": ["--kv-cache-dtype=fp8"],
    "--quantization fp8, weights alone rounded": ["--quantization=fp8"],
}
PROMPTS = [
    "Explain why the sky is blue to a child of ten.",
    "Write a Python function that merges two sorted lists.",
    "A train covers 210 km in 3 hours. How far does it go in 5? Show your steps.",
    "Tell a short story about a fox and a lantern.",
    "What caused the French Revolution?",
    "Draft an email that asks a landlord to mend a leaking tap.",
    "How do I make a simple tomato soup?",
    "Compare TCP with UDP.",
    "Write a poem about the first snow.",
    "How do vaccines train the immune system?",
    "Plan a weekend in Lisbon on a small budget.",
    "What is compound interest? Give an example.",
    "Write an SQL query for the five customers who spent the most, and explain it.",
    "Give three arguments for and against working from home.",
    "Describe the rules of chess briefly.",
    "Why do leaves change colour in autumn?",
]


class Answer(NamedTuple):
    tokens: list[int]  # the prompt's too
    logprobs: torch.Tensor  # [the last tokens, vocabulary]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=TEACHER, help="default: %(default)s")
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    return parser.parse_args()


def run_job(command: list[str], records: Iterable[object], path: Path) -> list[Answer]:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    output = path.with_suffix(".logprobs")
    stored = ["--device=cpu", "--logprobs=all", "--store=float32", "-o", str(output)]
    subprocess.run([*command, *stored, str(path)], check=True)
    return [
        Answer(row["tokens"].tolist(), torch.from_numpy(row["logprobs"])) for row in rows(output)
    ]


def to_score(answer: Answer) -> dict[str, list[int]]:
    start = len(answer.tokens) - len(answer.logprobs)
    return {"input_ids": answer.tokens, "labels": [-100] * start + answer.tokens[start:]}


def peer_logprobs(model: torch.nn.Module, answers: list[Answer]) -> Iterator[torch.Tensor]:
    for tokens, logprobs in answers:
        logits = model(torch.tensor([tokens[:-1]])).logits[0, -len(logprobs) :]
        yield logits.float().log_softmax(-1)


def through_fp8(values: torch.Tensor) -> torch.Tensor:
    """Rounds to E4M3 and back, with one scale for each row."""
    scales = (values.abs().amax(-1, keepdim=True) / FP8_MAXIMUM).clamp(min=1e-30)
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


def emulate_hopper(model: torch.nn.Module) -> None:
    """Rounds the weights and the inputs of the layers' products, in a float32 model."""
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name:
            module.weight.copy_(through_fp8(module.weight))
            module.register_forward_pre_hook(lambda _, inputs: through_fp8(inputs[0]))


def report(name: str, answers: list[Answer], others: Iterable[torch.Tensor]) -> None:
    by_row, agreements = [], 0
    for (_, exact), other in zip(answers, others, strict=True):
        by_row.append((exact.double().exp() * (exact - other)).sum(-1))
        agreements += int((exact.argmax(-1) == other.argmax(-1)).sum())
    divergences = torch.cat(by_row)
    print(
        f"{name}: mean KL {divergences.mean():.2g}, 99th percentile "
        f"{divergences.quantile(0.99):.2g}, the same best token at "
        f"{agreements / len(divergences):.1%} of {len(divergences):,} targets"
    )


def main() -> None:
    arguments = parse_arguments()
    # This also fetches the model into the cache where llmbatch looks for it.
    transformers.AutoTokenizer.from_pretrained(arguments.model)
    load = transformers.AutoModelForCausalLM.from_pretrained
    peer = load(arguments.model, dtype=torch.bfloat16)
    command = [str(arguments.program), "--model", arguments.model]
    with tempfile.TemporaryDirectory() as scratch:
        prompts = ({"prompt": prompt, "n": 2, "max_tokens": 128} for prompt in PROMPTS)
        answers = run_job([*command, "--chat"], prompts, Path(scratch, "prompts.jsonl"))
        for index, (label, options) in enumerate(ROUNDINGS.items()):
            path = Path(scratch, f"answers-{index}.jsonl")
            rounded = run_job([*command, *options], map(to_score, answers), path)
            report(label, answers, (answer.logprobs for answer in rounded))
    with torch.no_grad():
        report("Transformers in bfloat16", answers, peer_logprobs(peer, answers))
        if any(name.endswith(".experts") for name, _ in peer.named_modules()):
            print("Hopper is not emulated: no hook reaches the experts' products")
            return
        peer = load(arguments.model, dtype=torch.float32)
        emulate_hopper(peer)
        label = "Emulation of Hopper, weights and inputs rounded"
        report(label, answers, peer_logprobs(peer, answers))


if __name__ == "__main__":
    main()
