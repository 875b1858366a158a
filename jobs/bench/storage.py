"""What a target costs and what it loses, by the options that say what is stored, on SmolLM2.

The teacher answers once with --logprobs all. A real job for each setting then scores those answers,
and its files are weighed and compared with the full distributions. --search first finds the --mass
at which each K keeps as much probability as plain top-50.
"""

import argparse
import json
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from common.chat_prompts import TEACHER, prompts, write_prompts
from common.stored_rows import rows
from common.whole_job import run

Array = np.ndarray[Any, Any]
SETTINGS = [
    "--logprobs 64",
    "--logprobs 128 --mass 0.99",
    "--logprobs 1 --draws 50",
    "--logprobs 50",
    "--logprobs 64 --mass 0.982",
]
SEARCHED = (52, 56, 64, 80, 96, 128)


def write_answers(full: Path, path: Path) -> None:
    """The text and the prompt go along unused, so that they weigh what they do when generated."""
    with path.open("w") as file:
        for row in rows(full):
            labels = np.full_like(row["tokens"], -100)
            labels[row["position"]] = row["tokens"][row["position"]]
            record = {"input_ids": row["tokens"].tolist(), "labels": labels.tolist()}
            print(json.dumps(record | {k: row["json"][k] for k in ("text", "messages")}), file=file)


def search(full: Path) -> None:
    width = max(SEARCHED)
    best = np.concatenate(
        [-np.sort(np.partition(-np.exp(row["logprobs"]), width)[:, :width]) for row in rows(full)]
    )
    before, wanted = best.cumsum(1) - best, best[:, :50].sum(1).mean()
    print(f"top-50 keeps {wanted:.2%}; so do:")
    for count in SEARCHED:
        for mass in np.arange(0.9, 1, 0.001):
            kept = before[:, :count] < mass
            if (best[:, :count] * kept).sum(1).mean() >= wanted:
                print(f"  --logprobs {count} --mass {mass:.3f}: {kept.sum(1).mean():.1f} entries")
                break


def estimate(row: dict[str, Any], exact: Array) -> Array:
    """The stored distribution: the entries renormalised, or with S draws, the entries as they are
    and 1/S for each draw of another token."""
    taught, (target, rank) = np.zeros_like(exact), np.nonzero(row["top_ids"] >= 0)
    if (draws := row.get("draw_ids")) is not None:
        np.add.at(taught, (np.arange(len(draws))[:, None], draws), 1 / draws.shape[1])
    taught[target, row["top_ids"][target, rank]] = np.exp(
        row["top_logprobs"][target, rank], dtype="f4"
    )
    return taught if draws is not None else taught / taught.sum(1, keepdims=True)


def measure(full: Path, folders: list[Path]) -> Iterator[list[str]]:
    """Errors are total variation distances. Summed over targets, noise cancels and bias stays."""
    targets, answers, entropy = 0, 0, 0.0
    mass, by_target, by_answer = np.zeros((3, len(folders)))
    summed: list[Any] = [0.0] * len(folders)
    for reference, *stored in zip(rows(full), *map(rows, folders), strict=True):
        exact = np.exp(reference["logprobs"])
        targets, answers = targets + len(exact), answers + 1
        entropy += reference["entropy"].sum()
        for i, row in enumerate(stored):
            assert np.array_equal(row["tokens"], reference["tokens"])
            taught = estimate(row, exact)
            error = taught - exact
            total = error.sum(0, dtype="f8")
            mass[i] += exact[taught > 0].sum()
            by_target[i] += np.abs(error).sum() / 2
            by_answer[i] += np.abs(total).sum() / 2
            summed[i] += total
    print(f"{answers} answers, {targets} targets, mean entropy {entropy / targets:.2f} nats")
    for i, folder in enumerate(folders):
        size = sum(path.stat().st_size for path in folder.iterdir())
        errors = (by_target[i], by_answer[i], np.abs(summed[i]).sum() / 2)
        yield [f"{size / targets:.1f}", f"{mass[i] / targets:.2%}"] + [
            f"{error / targets:.4f}" for error in errors
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the jobs, which resume; about 3 GB")
    parser.add_argument("--settings", nargs="*", default=SETTINGS, help="each a job's options")
    parser.add_argument("--temperature", default="0.7", help="of the answers")
    parser.add_argument("--answers", type=int, default=96)
    parser.add_argument("--search", action="store_true")
    parser.add_argument("--program", default="build/llmbatch")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    def job(source: Path, words: str) -> Path:
        output = options.folder / words.replace(" ", "").strip("-")
        common = [f"--model={TEACHER}", f"--part-rows={options.answers}", f"--output={output}"]
        run(options.program, *common, *shlex.split(words), str(source))
        return Path(output)

    asked = write_prompts(options.folder / "prompts.jsonl", prompts()[: options.answers])
    answer = f"--temperature {options.temperature} --max-tokens 192 --refill"
    full = job(asked, f"--logprobs all --store float32 {answer}")
    if options.search:
        search(full)
    write_answers(full, answers := options.folder / "answers.jsonl")
    table = list(measure(full, [job(answers, words) for words in options.settings]))
    print("| Setting | Bytes a target | Mass kept | Error: a target | an answer | all answers |")
    for words, figures in zip(options.settings, table, strict=True):
        print("|", " | ".join([f"`{words}`", *figures]), "|")


if __name__ == "__main__":
    main()
