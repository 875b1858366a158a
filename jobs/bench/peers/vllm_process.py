"""usage: vllm_process.py ORDERS ANSWERS

Starts vLLM with the settings on the first line of ORDERS, and runs the task on each later one.
ANSWERS gets a line that describes the start, and then one for each task with a label. vLLM is timed
warm, from token ids in memory to its flattest form of logprobs in memory, and writes no file.
"""

import gc
import json
import os
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# vLLM is faster at some things with these, so a figure must say which it had.
OPTIONAL_KERNELS = ("flashinfer", "deep_gemm", "cutlass")


def describe_start(engine: Any, settings: dict[str, Any], seconds: float) -> dict[str, Any]:
    config = engine.llm_engine.vllm_config
    return {
        "version": version("vllm"),
        "torch": version("torch"),
        "start_seconds": round(seconds),
        "settings": {key: value for key, value in settings.items() if key != "model"},
        "environment": {key: value for key, value in os.environ.items() if key.startswith("VLLM_")},
        "installed": {name: find_spec(name) is not None for name in OPTIONAL_KERNELS},
        "model_runner": 2 if config.use_v2_model_runner else 1,
        "async_scheduling": config.scheduler_config.async_scheduling,
        "cache_blocks": config.cache_config.num_gpu_blocks,
        "block_tokens": config.cache_config.block_size,
    }


def count_tokens(task: dict[str, Any], outputs: list[Any]) -> int:
    """As llmbatch's rate counts them, after checking that the work was done."""
    tokens = 0
    for row, most, output in zip(task["rows"], task["most_generated"], outputs, strict=True):
        answer = output.outputs[0]
        count = len(answer.token_ids) if most else len(row)
        logprobs = answer.logprobs if most else output.prompt_logprobs
        if most and not task["stop_tokens"] and count != most:
            raise RuntimeError(f"an answer has {count} tokens, which is not the workload")
        if task["logprobs"] and (len(logprobs) != count or len(logprobs[-1]) < task["logprobs"]):
            raise RuntimeError("a row lacks logprobs")
        tokens += count
    return tokens


def run_task(engine: Any, sampling: type, task: dict[str, Any]) -> dict[str, Any]:
    # No seed for a request, which would make it sample row by row.
    parameters = [
        sampling(
            max_tokens=most or 1,
            stop_token_ids=task["stop_tokens"],
            ignore_eos=True,
            detokenize=False,
            flat_logprobs=True,
            **{"logprobs" if most else "prompt_logprobs": task["logprobs"]},
        )
        for most in task["most_generated"]
    ]
    prompts = [{"prompt_token_ids": row} for row in task["rows"]]
    if not engine.reset_prefix_cache():
        raise RuntimeError("vLLM kept its cache of prefixes, and might skip rows that it has seen")
    # The collector would walk the logprobs again and again as they pile up.
    gc.collect()
    gc.disable()
    start, start_busy = time.perf_counter(), time.process_time()
    outputs = engine.generate(prompts, parameters, use_tqdm=False)
    seconds, busy = time.perf_counter() - start, time.process_time() - start_busy
    ended = time.time()
    gc.enable()
    tokens = count_tokens(task, outputs)
    # Near 1, the rate is that of this process's Python, and not of the GPU.
    figures = {"rate": tokens / seconds, "work_seconds": seconds, "front_end_busy": busy / seconds}
    if task["stop_tokens"]:
        figures["mean_answer"] = tokens / len(outputs)
    return {"figures": figures, "ended": ended}


def main() -> None:
    from vllm import LLM, SamplingParams

    with Path(sys.argv[1]).open() as orders, Path(sys.argv[2]).open("w", buffering=1) as answers:
        settings, start = json.loads(next(orders)), time.perf_counter()
        for package, instead in settings.pop("without", {}).items():
            if not find_spec(package):
                settings = instead | settings
        if settings.get("load_format") == "dummy":
            engine = LLM(**settings, worker_extension_cls="vllm_weights.LifelikeWeights")
            engine.collective_rpc("make_weights_lifelike")
        else:
            engine = LLM(**settings)
        print(
            json.dumps(describe_start(engine, settings, time.perf_counter() - start)), file=answers
        )
        for task in map(json.loads, orders):
            answer = run_task(engine, SamplingParams, task)
            print(*task.get("label", ["warm-up"])[:2], json.dumps(answer["figures"]), flush=True)
            if "label" in task:
                print(json.dumps({"label": task["label"]} | answer), file=answers)


if __name__ == "__main__":
    main()
