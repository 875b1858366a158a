"""Writes a workload's model folder and input."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from common.checkpoint import write_checkpoint
from common.workloads import MOST_ROWS, TOP_COUNT, Shape, Workload

ROOT = Path(__file__).resolve().parents[3]
TOKENIZER = ROOT / "jobs/demo/teacher/tokenizer.json"
# Of this project's own files, with that small vocabulary.
CHARACTERS_A_TOKEN = 1.5


class Job(NamedTuple):
    workload: Workload
    folder: Path
    arguments: list[str]  # the last is the input
    targets: int | None  # that the job must store; not known for text or with stop tokens


def stop_tokens(shape: Shape, mean_answer: int) -> list[int]:
    count = round(shape.vocab / mean_answer) if mean_answer else 0
    return Random("stops").sample(range(shape.vocab), count)


def text_records(workload: Workload, random: Random) -> Iterator[dict[str, Any]]:
    sources = sorted([*ROOT.glob("docs/*.md"), *ROOT.glob("src/*/*.c")])
    corpus = "".join(path.read_text(encoding="utf-8") for path in sources)
    length = int(workload.given * CHARACTERS_A_TOKEN)
    for _ in range(workload.rows):
        start = random.randrange(len(corpus) - length)
        yield {"text": corpus[start : start + length]}


def token_records(workload: Workload, random: Random) -> Iterator[tuple[dict[str, Any], int]]:
    """Each record, and its number of targets."""
    ids = range(workload.shape.vocab)
    prefix = random.choices(ids, k=workload.prefix)
    for _ in range(workload.rows):
        length = random.randint(*workload.ragged) if workload.ragged else workload.given
        tokens = random.choices(ids, k=length)
        if workload.generated:
            yield {"prompt_token_ids": tokens}, workload.generated
        elif prefix:
            yield {"input_ids": prefix + tokens, "labels": [-100] * len(prefix) + tokens}, length
        else:
            yield {"input_ids": tokens}, length - 1


def job_options(workload: Workload, seed: int) -> list[str]:
    options = [f"--logprobs={TOP_COUNT}", f"--max-model-len={workload.positions}"]
    if workload.generated:
        options += [f"--max-tokens={workload.generated}", f"--seed={seed}"]
        options.append(f"--max-num-seqs={min(workload.rows, MOST_ROWS)}")
    if stops := stop_tokens(workload.shape, workload.mean_answer):
        options.append(f"--stop-token-ids={','.join(map(str, stops))}")
    if workload.cache_bytes:
        options.append(f"--kv-cache-memory-bytes={workload.cache_bytes}")
    options += ["--quantization=fp8"] * workload.fp8 + ["--kv-cache-dtype=fp8"] * workload.fp8_cache
    return [*options, *workload.options]


@contextmanager
def written(workload: Workload, seed: int = 0, model: Path | None = None) -> Iterator[Job]:
    """`model` is a checkpoint of the workload's shape, to use in place of dummy weights."""
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        folder, random, targets = Path(name), Random(seed), 0
        (folder / "config.json").write_text(json.dumps(workload.shape.config(workload.positions)))
        with (folder / "rows.jsonl").open("w") as file:
            if workload.text:
                shutil.copy(TOKENIZER, folder)
                file.writelines(json.dumps(row) + "\n" for row in text_records(workload, random))
            else:
                for row, count in token_records(workload, random):
                    print(json.dumps(row), file=file)
                    targets += count
        if workload.stored:
            write_checkpoint(folder, workload.shape)
        arguments = [f"--model={model or folder}", *job_options(workload, seed)]
        arguments += ["--load-format=dummy"] * (not model and not workload.stored)
        known = targets if targets and not workload.mean_answer else None
        yield Job(workload, folder, [*arguments, str(folder / "rows.jsonl")], known)
