"""How far each way to store a teacher leaves kd_loss from the dense loss, on a student's answers.

The student answers at temperature 1, and the teacher scores that folder with each setting. The
dense loss is written out here, from the teacher's `--logprobs all`. It needs the Python package.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

import llmbatch
from common.chat_prompts import TEACHER, prompts, write_prompts
from common.whole_job import run


class Setting(NamedTuple):
    job: str
    tail: str = "bucket"


SETTINGS = [
    Setting("--logprobs 1", "sampled"),
    Setting("--logprobs 16"),
    Setting("--logprobs 16 --query-ids 16"),
    Setting("--logprobs 64"),
    Setting("--logprobs 64", "renormalize"),
    Setting("--logprobs 64 --query-ids 64"),
    Setting("--logprobs 16 --query-ids 16 --draws 16", "draws"),
]
DIVERGENCES = ("forward", "reverse", "jsd")


def dense_loss(teacher: Tensor, student: Tensor, divergence: str) -> Tensor:
    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum()

    if divergence == "jsd":
        mixture = ((teacher.exp() + student.exp()) / 2).log()
        return (kl(teacher, mixture) + kl(student, mixture)) / 2
    return kl(teacher, student) if divergence == "forward" else kl(student, teacher)


def compare(logits: Tensor, dense: dict[str, Any], rows: list[Any]) -> Iterator[list[float]]:
    """For each divergence and setting: the two losses, and the squared lengths of the gradient's
    error and of the dense gradient. `logits` are the student's, up to the last token's."""
    for divergence in DIVERGENCES:
        teacher = torch.tensor(dense["logprobs"]).log_softmax(1)
        exact = dense_loss(teacher, logits[0, :-1].log_softmax(1), divergence)
        (wanted,) = torch.autograd.grad(exact, logits)
        for setting, row in zip(SETTINGS, rows, strict=True):
            if setting.tail == "sampled" and divergence != "reverse":
                yield [torch.nan] * 4
                continue
            options: dict[str, Any] = {"divergence": divergence, "tail": setting.tail}
            loss = llmbatch.kd_loss(logits, answer_of(row), reduction="sum", **options)
            error = torch.autograd.grad(loss, logits)[0] - wanted
            yield [x.item() for x in (loss, exact, error.square().sum(), wanted.square().sum())]


def answer_of(row: dict[str, Any]) -> dict[str, Tensor]:
    """A batch of the row from its prompt's last token on."""
    start = row["prompt_length"] - 1
    cut = {"input_ids": row["input_ids"][start:], "position": row["position"] - start}
    return llmbatch.collate([row | cut])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the jobs, which resume; about 1 GB")
    parser.add_argument("--student", default=TEACHER)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--answers", type=int, default=24)
    parser.add_argument("--program", default="build/llmbatch")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    def job(model: str, source: Path, words: str) -> Path:
        output: Path = options.folder / words.replace(" ", "").strip("-")
        run(options.program, f"--model={model}", f"--output={output}", *words.split(), str(source))
        return output

    asked = write_prompts(options.folder / "prompts.jsonl", prompts()[: options.answers])
    answers = job(options.student, asked, "--max-tokens 96")
    jobs = ["--logprobs all --store float32", *(setting.job for setting in SETTINGS)]
    scored = [llmbatch.Dataset(job(options.teacher, answers, words)) for words in jobs]
    student = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32)
    student.requires_grad_(False)
    sums, targets = torch.zeros(len(DIVERGENCES) * len(SETTINGS), 4, dtype=torch.float64), 0
    for dense, *rows in zip(*scored, strict=True):
        tokens, count = torch.tensor(dense["input_ids"]).long(), len(dense["position"])
        logits = student(tokens[None], logits_to_keep=count + 1).logits.requires_grad_()
        sums += torch.tensor([*compare(logits, dense, rows)])
        targets += count
    table = sums.view(len(DIVERGENCES), len(SETTINGS), 4).transpose(0, 1)
    print(f"{targets:,} targets; a cell is the loss, and its gradient's relative error")
    print("| The job | `tail` |", " | ".join(DIVERGENCES), "|")
    print("| Dense | |", " | ".join(f"{loss / targets:.4f}" for loss in table[1, :, 1]), "|")
    for setting, figures in zip(SETTINGS, table, strict=True):
        cells = [
            "" if loss.isnan() else f"{loss / targets:.4f}, {(error / length).sqrt():.1%}"
            for loss, _, error, length in figures
        ]
        print(f"| `{setting.job}` | `{setting.tail}` |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
