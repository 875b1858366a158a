"""How much work a kill would lose while long answers are generated, by simulation. Needs no GPU.

Whole jobs run through the real scheduler, threads and files, on a device that only keeps a clock
(`make test-programs` builds it). A step takes the longer of its GEMMs and its read of the weights,
plus its read of the cache. For a kill, the parts published after it are removed and the job is
resumed. The loss is how much later it then ends. Options after -- go to llmbatch.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

from common.job_files import stop_tokens
from common.workloads import LLAMA_3_8B, QWEN3_32B, Shape

# An H200's.
CARD_GIB, FLOPS, MEMORY_SPEED, SWAP_SPEED = 140, 660e12, 4200e9, 25e9
PROMPT_TOKENS = 256
EVEN_KILLS = 8
# The clock runs fast, so a real disk's pause of a quarter second would count as minutes.
RAM_DISK = "/dev/shm"


class Case(NamedTuple):
    model: str
    shape: Shape
    limit: int
    mean: int  # of the answers before the limit cuts them; 0: one id stops them, so few end
    rows: int


CASES = [
    Case("Llama-3-8B", LLAMA_3_8B, 16384, 4000, 3000),
    Case("Qwen3-32B", QWEN3_32B, 16384, 400, 6000),
    Case("Qwen3-32B", QWEN3_32B, 16384, 4000, 1200),
    Case("Qwen3-32B", QWEN3_32B, 16384, 8000, 500),
    Case("Qwen3-32B", QWEN3_32B, 16384, 0, 150),
    Case("Qwen3-32B", QWEN3_32B, 32768, 8000, 500),
    Case("Qwen3-32B", QWEN3_32B, 32768, 0, 60),
]


def card(shape: Shape, speedup: float) -> str:
    """As the simulated device takes it."""
    weights = shape.weights(0)
    cache_bytes = shape.layers * shape.layer_cache_bytes
    seconds = [2 * weights / MEMORY_SPEED, 2 * weights / FLOPS, cache_bytes / MEMORY_SPEED]
    return " ".join(map(str, [CARD_GIB, *seconds, 1 / SWAP_SPEED, speedup]))


def write_job(case: Case, folder: Path) -> list[str]:
    config = case.shape.config(case.limit + PROMPT_TOKENS)
    (folder / "config.json").write_text(json.dumps(config))
    random, ids = Random(0), range(case.shape.vocab)
    with (folder / "rows.jsonl").open("w") as file:
        for _ in range(case.rows):
            print(json.dumps({"prompt_token_ids": random.choices(ids, k=PROMPT_TOKENS)}), file=file)
    job = [f"--model={folder}", "--load-format=dummy", "--logprobs=1", f"--max-tokens={case.limit}"]
    # A real teacher has a stop token, so the scheduler cannot know that answers run to the limit.
    stops = stop_tokens(case.shape, case.mean) if case.mean else [0]
    return [*job, f"--stop-token-ids={','.join(map(str, stops))}", str(folder / "rows.jsonl")]


def simulate(program: Path, case: Case, options: list[str], speedup: float) -> str:
    environment = os.environ | {"TIMED_GPU": card(case.shape, speedup)}

    def run(*words: str) -> str:
        done = subprocess.run(
            [program, *words], env=environment, capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise RuntimeError(done.stderr)
        return done.stdout

    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-", dir=RAM_DISK) as name:
        job, output = [*write_job(case, Path(name)), *options], Path(name, "out")
        seconds, moments, made = np.loadtxt(run(*job, f"--output={output}").splitlines()).T
        parts = json.loads((output / "_SUCCESS").read_text())["parts"]
        published = {path.name: path.stat().st_ctime for path in sorted(output.glob("part-*.h5"))}

        def minutes_lost(step: int) -> float:
            killed = min(moments[step], max(published.values()))  # a file's clock is coarse
            lost = [part for part, moment in published.items() if moment >= killed]
            with tempfile.TemporaryDirectory(dir=name) as left:
                ignore = shutil.ignore_patterns("_SUCCESS", *lost)
                shutil.copytree(output, left, ignore=ignore, dirs_exist_ok=True)
                again = np.loadtxt(run(*job, f"--output={left}").splitlines())[-1, 0]
            return float(seconds[step] + again - seconds[-1]) / 60

        times = (np.arange(EVEN_KILLS) + 0.5) / EVEN_KILLS * seconds[-1]
        even = [minutes_lost(step) for step in np.searchsorted(seconds, times)]
        kept = (np.array([*published.values()]) <= moments[:, None]) @ [p["targets"] for p in parts]
        # When most tokens are in no part, and when the last answer is about to end.
        unlucky = [minutes_lost(step) for step in (int((made - kept).argmax()), len(made) - 2)]
        speeds = [f"--gpu-tflops={FLOPS / 1e12}", f"--gpu-bandwidth={MEMORY_SPEED / 1e9}"]
        plan = run("plan", "--json", "--gpus=1", f"--gpu-memory={CARD_GIB}", *speeds, *job)
    line = f"{seconds[-1] / 60:8.0f}{case.rows / len(parts):11.0f}"
    line += f"{np.mean(even):11.1f}{max(even + unlucky):11.1f}"
    if not case.mean:
        line += f"   plan's estimate: {json.loads(plan)['estimated_seconds'] / 60:.0f}"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/tests/support/tools/timed_gpu"))
    add("--speedup", type=float, default=1000, help="of the clock; default: %(default)s")
    add("options", nargs="*", help="for llmbatch")
    arguments = parser.parse_args()
    print(f"{'Minutes of a GPU':53}{'job':>8}{'part rows':>11}{'mean loss':>11}{'most loss':>11}")
    for case in CASES:
        for batch, flags in {"static": [], "refill": ["--refill"]}.items():
            answers = f"mean {case.mean:,}" if case.mean else "few stop"
            label = f"{case.model}, limit {case.limit:,}, {answers}, {batch}"
            line = simulate(arguments.program, case, flags + arguments.options, arguments.speedup)
            print(f"{label:53}{line}", flush=True)


if __name__ == "__main__":
    main()
