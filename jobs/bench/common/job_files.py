"""Writes a workload's model folder and input."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np

from common.workloads import TOP_COUNT, Shape, Workload

ROOT = Path(__file__).resolve().parents[3]
TOKENIZER = ROOT / "jobs/demo/teacher/tokenizer.json"
# Of this project's own files, with that small vocabulary.
CHARACTERS_A_TOKEN = 1.5


class Job(NamedTuple):
    workload: Workload
    folder: Path
    arguments: list[str]
    targets: int | None  # that the job must store; not known for text


def llama_tensors(shape: Shape) -> Iterator[tuple[str, list[int]]]:
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    yield "model.embed_tokens.weight", [shape.vocab, shape.hidden]
    yield "lm_head.weight", [shape.vocab, shape.hidden]
    yield "model.norm.weight", [shape.hidden]
    sizes = {
        "input_layernorm": [shape.hidden],
        "post_attention_layernorm": [shape.hidden],
        "self_attn.q_proj": [queries, shape.hidden],
        "self_attn.k_proj": [keys, shape.hidden],
        "self_attn.v_proj": [keys, shape.hidden],
        "self_attn.o_proj": [shape.hidden, queries],
        "mlp.gate_proj": [shape.mlp, shape.hidden],
        "mlp.up_proj": [shape.mlp, shape.hidden],
        "mlp.down_proj": [shape.hidden, shape.mlp],
    }
    for layer in range(shape.layers):
        yield from ((f"model.layers.{layer}.{name}.weight", size) for name, size in sizes.items())


def write_weights(path: Path, shape: Shape) -> None:
    """One run of random bfloat16 values over and over: only the file's size matters."""
    header, size = {}, 0
    for name, dimensions in llama_tensors(shape):
        start, size = size, size + 2 * math.prod(dimensions)
        header[name] = {"dtype": "BF16", "shape": dimensions, "data_offsets": [start, size]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    floats = np.random.default_rng(0).normal(0, 0.02, 1 << 22).astype("<f4")
    run = (floats.view("<u4") >> 16).astype("<u2").tobytes()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for done in range(0, size, len(run)):
            file.write(run[: size - done])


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
            shortest = workload.shortest_answer or workload.generated
            answer = round(shortest * (workload.generated / shortest) ** random.random())
            yield {"prompt_token_ids": tokens, "max_tokens": answer}, answer
        elif prefix:
            yield {"input_ids": prefix + tokens, "labels": [-100] * len(prefix) + tokens}, length
        else:
            yield {"input_ids": tokens}, length - 1


@contextmanager
def written(workload: Workload) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        folder, random, targets = Path(name), Random(0), 0
        (folder / "config.json").write_text(json.dumps(workload.shape.config()))
        with (folder / "rows.jsonl").open("w") as file:
            if workload.text:
                shutil.copy(TOKENIZER, folder)
                file.writelines(json.dumps(row) + "\n" for row in text_records(workload, random))
            else:
                for row, count in token_records(workload, random):
                    print(json.dumps(row), file=file)
                    targets += count
        arguments = [f"--model={folder}", f"--logprobs={TOP_COUNT}", str(folder / "rows.jsonl")]
        if workload.stored:
            write_weights(folder / "model.safetensors", workload.shape)
        else:
            arguments.append("--load-format=dummy")
        if workload.generated:
            arguments.append(f"--max-num-seqs={min(workload.rows, 1024)}")
        yield Job(workload, folder, [*arguments, *workload.options], targets or None)
