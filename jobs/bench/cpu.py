"""Times whole llmbatch jobs on the CPU beside Transformers in float32, on SmolLM2-135M.

Both use the CPUs that this process may run on; choose them with taskset. llmbatch's time is that of
its whole process, file included. Transformers' leaves out its start and writes no file.
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from common.chat_prompts import TEACHER
from common.whole_job import run
from peers.hugging_face import fetch_top, generate

# Rows, given tokens a row, generated tokens a row.
WORKLOADS = [(32, 128, 0), (4, 1024, 0), (1, 32, 128), (32, 32, 48), (256, 4, 10)]
# Each is timed beside the plain job, on the first workload.
OPTIONS = ["--mass=0.99", "--draws=50", "--kd-temperatures=2,4"]
REPEATS = 15


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Seconds on the clock, and of CPU time in this process and its children."""

    def now() -> tuple[float, float]:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), time.process_time() + children.ru_utime + children.ru_stime

    start = now()
    work()
    end = now()
    return end[0] - start[0], end[1] - start[1]


def run_llmbatch(program: str, tokens: torch.Tensor, generated: int, *more: str) -> None:
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as folder:
        rows = Path(folder, "rows.jsonl")
        field = "prompt_token_ids" if generated else "input_ids"
        rows.write_text("".join(json.dumps({field: row}) + "\n" for row in tokens.tolist()))
        options = [f"--max-tokens={generated}", f"--max-num-seqs={len(tokens)}", "--ignore-eos"]
        job = [f"--model={TEACHER}", "--device=cpu", "-o", f"{folder}/out", str(rows)]
        run(program, *job, *more, *(options if generated else []))


def run_transformers(model: Any, tokens: torch.Tensor, generated: int) -> None:
    if generated:
        generate(model, tokens, generated)
    else:
        for batch in tokens.split(max(1, 1024 // tokens.shape[1])):
            fetch_top(model(batch, use_cache=False).logits)


def print_costs(program: str, config: dict[str, Any], tokens: torch.Tensor) -> None:
    """What each option adds to a job with one layer, over the time of the job with all of them.

    The options work on the logits alone, and in the whole job the noise would hide them.
    """

    def seconds(*options: str) -> float:
        return timed(partial(run_llmbatch, program, tokens, 0, *options))[1]

    whole = min(seconds() for _ in range(3))
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config | {"num_hidden_layers": 1}))
        one_layer = partial(seconds, f"--model={folder}", "--load-format=dummy", "--threads=1")
        turns = [[one_layer(), *map(one_layer, OPTIONS)] for _ in range(REPEATS)]
    plain, *others = map(min, zip(*turns, strict=True))
    for option, taken in zip(OPTIONS, others, strict=True):
        print(f"{option}: {(taken - plain) / whole:+.1%} of CPU time")


def main() -> None:
    program = sys.argv[1] if len(sys.argv) > 1 else "build/llmbatch"
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    run_transformers(model, torch.ones(2, 8, dtype=torch.long), 2)
    print(f"threads: {torch.get_num_threads()}; a ratio is llmbatch's rate over Transformers'")
    for rows, given, generated in WORKLOADS:
        tokens = torch.randint(model.config.vocab_size, (rows, given))
        ours = timed(partial(run_llmbatch, program, tokens, generated))
        theirs = timed(partial(run_transformers, model, tokens, generated))
        print(f"{rows:4} x ({given} in, {generated} out):", end="")
        for name, our, their in zip(("clock", "CPU time"), ours, theirs, strict=True):
            print(f"  {name} {our:.1f} s and {their:.1f} s, ratio {their / our:.2f}", end="")
        print(flush=True)
    tokens = torch.randint(model.config.vocab_size, WORKLOADS[0][:2])
    print_costs(program, model.config.to_dict(), tokens)


if __name__ == "__main__":
    main()
