"""Times the reading of Parquet, beside the tokens a second that a node's GPUs take.

In a job, one thread of rank 0 hashes and decodes all the input, and each replica has a thread that
tokenises its share. `plan --sample=1` and `prepare` do the work of the first, and `plan` that of
both. Rates are in tokens per second of CPU time, less the time to start, and the best of three.
"""

import argparse
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from common import job_files
from common.whole_job import run, run_watched
from common.workloads import TINY
from tokenize_speed import children_seconds, python_library

RUNS = 3
ROWS = 10_000
ROW_CHARACTERS = 2000
GROUP_ROWS = 1000
GPUS = 8
NODE_TOKENS_A_SECOND = 2.7e6  # eight GPUs that score with a teacher of 0.6B


class Cost(NamedTuple):
    cpu_seconds: float
    wall_seconds: float


def texts() -> Iterator[str]:
    corpus, random = "".join(python_library()), Random(0)
    for _ in range(ROWS):
        start = random.randrange(len(corpus) - ROW_CHARACTERS)
        yield corpus[start : start + ROW_CHARACTERS]


def chat(text: str, random: Random) -> dict[str, Any]:
    quarter = len(text) // 4
    question, result, thought, answer = (text[n * quarter :][:quarter] for n in range(4))
    name = f"argument{random.randrange(20)}"
    parameters = {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}
    call = {"type": "function", "function": {"name": "look_up", "arguments": {name: "this"}}}
    return {
        "tools": [{"type": "function", "function": {"name": "look_up", "parameters": parameters}}],
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "reasoning_content": thought, "content": answer},
        ],
    }


SHAPES: dict[str, Callable[[str, Random], dict[str, Any]]] = {
    "text": lambda text, _: {"text": text},
    "chats": chat,
    "token ids": lambda text, random: {"input_ids": random.choices(range(2**17), k=len(text) // 4)},
}


def cost_of(*command: str, output: Path) -> Cost:
    costs = []
    for _ in range(RUNS):
        shutil.rmtree(output, ignore_errors=True)
        cpu, wall = children_seconds(), time.monotonic()
        run(*command, f"--output={output}")
        costs.append(Cost(children_seconds() - cpu, time.monotonic() - wall))
    return min(costs)


def measure(program: str, folder: Path, shape: str, rows: list[dict[str, Any]]) -> None:
    table, lines = folder / "rows.parquet", folder / "rows.jsonl"
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), table, row_group_size=GROUP_ROWS)
    lines.write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = [f"--model={folder}", "--load-format=dummy", "--threads=1"]
    printed = run(program, "plan", "--json", *options, str(table))
    tokens = json.JSONDecoder().raw_decode(printed[printed.index("{\n") :])[0]["tokens"]

    def cost(command: str, path: Path, copies: int, *more: str) -> Cost:
        """Of one copy. The quick commands read many, so that their start does not drown them."""
        words = [program, command, *options, *more, *[str(path)] * copies]
        whole, start = (cost_of(*words, *x, output=folder / "out") for x in ([], ["--limit=1"]))
        return Cost(*((a - b) / copies for a, b in zip(whole, start, strict=True)))

    scan, decoding = cost("prepare", table, 10), cost("plan", table, 10, "--sample=1")
    everything, as_lines = cost("plan", table, 1), cost("plan", lines, 1)
    print(f"{shape}: {tokens:,} tokens in {table.stat().st_size / 2**20:.0f} MiB")
    for name, (cpu, wall) in (
        ("scan", scan),
        ("decoding", decoding),
        ("decoding and tokenising", everything),
        ("the same, of JSON Lines", as_lines),
    ):
        print(f"  {name:24}{cpu:7.3f} s of CPU,{wall:7.3f} s{tokens / cpu:15,.0f} tokens/s")
    needed = tokens / NODE_TOKENS_A_SECOND
    first = needed / (scan.cpu_seconds + decoding.cpu_seconds)
    others = GPUS * needed / (everything.cpu_seconds - decoding.cpu_seconds)
    print(f"  rank 0's thread is {first:.1f} times as fast as a node's GPUs; scaled from one core,")
    print(f"  {GPUS} tokenising threads are {others:.1f} times as fast", flush=True)


def measure_memory(program: str, folder: Path, rows: list[str]) -> None:
    path = folder / "large"
    for copies in (1, 25):
        table = pa.table({"text": pa.concat_arrays([pa.array(rows)] * copies)})
        peaks = []
        for form in ("Parquet", "stream"):
            if form == "Parquet":
                pq.write_table(table, path, row_group_size=len(table))
            else:
                with pa.ipc.new_stream(str(path), table.schema) as writer:
                    writer.write_table(table)
            gib = run_watched(program, "plan", f"--model={folder}", "--sample=1", str(path))[1]
            peaks.append(f"{gib * 1024:.0f} MiB as {form}")
        print(f"one group of {table.nbytes / 2**20:.0f} MiB: a peak of {', '.join(peaks)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/llmbatch")
    default = job_files.TOKENIZER.parent
    explanation = "a folder with a tokenizer and a chat template. The default's tokens are short"
    parser.add_argument("--model", type=Path, default=default, help=explanation)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        folder, rows, random = Path(name), [*texts()], Random(0)
        for path in [*options.model.glob("tokenizer*.json"), *options.model.glob("*.jinja")]:
            shutil.copy(path, folder)
        # Any model will do that has room for the tokens.
        config = TINY.config() | {"vocab_size": 2**19, "max_position_embeddings": 2**14}
        (folder / "config.json").write_text(json.dumps(config))
        for shape, make in SHAPES.items():
            measure(options.program, folder, shape, [make(text, random) for text in rows])
        measure_memory(options.program, folder, rows)


if __name__ == "__main__":
    main()
