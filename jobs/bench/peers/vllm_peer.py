"""vLLM's settings and its share of a benchmark. One start of it runs all workloads of a Setup.

It runs in a process of its own (vllm_process.py), perhaps of another Python, and gives the card
back when that ends. The settings are chosen for vLLM 0.26.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

from common.deepseek import DeepSeek
from common.job_files import stop_tokens, token_records
from common.results import Report, Run
from common.teachers import Gemma4, Qwen35, Teacher
from common.whole_job import busy_share, gpu_activity
from common.workloads import MOST_ROWS, PASS_TOKENS, TOP_COUNT, Setup, Workload

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # It serves only top-k and top-p, which no workload here has, and compiles at its first use.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
DEFAULT_UTILIZATION = 0.92
# Its latent attention takes 7.6 GiB at a time as graphs are captured, after the cache is sized.
LATENT_UTILIZATION = 0.7
# For each logit of a prompt: itself, its logprob in float32, and the work of ranking it.
BYTES_A_LOGIT = 12
WARM_UP_SEED, WARM_UP_ANSWER, WARM_UP_PROMPT = -1, 32, 128

# Of llmbatch's answers, by workload and repeat.
Lengths = dict[tuple[Workload, int], list[int]]


def is_installed(python: str) -> bool:
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    return subprocess.run([python, "-c", probe], check=False).returncode == 0


def teacher_settings(shape: Teacher) -> dict[str, Any]:
    """vllm_process.py applies those under "without" if it lacks the package that they name."""
    # It refuses more rows than it has recurrent states for.
    chosen: dict[str, Any] = {"max_num_seqs": shape.rows, "max_cudagraph_capture_size": shape.rows}
    if isinstance(shape, Qwen35):
        chosen["language_model_only"] = True
        chosen["without"] = {"flashinfer": {"gdn_prefill_backend": "triton"}}
    if isinstance(shape, Gemma4):
        chosen["hf_overrides"] = shape.global_sizes()  # which Transformers drops from the config
        chosen["without"] = {"cutlass": {"attention_backend": "TRITON_ATTN"}}
    return chosen


def settings(setup: Setup, workloads: list[Workload], card_bytes: int) -> dict[str, Any]:
    """For LLM(). Compilation, async scheduling and prefix caching are on by default."""
    utilization = DEFAULT_UTILIZATION
    # With experts or recurrent layers it takes its older model runner, which holds a whole span's
    # logits for prompt_logprobs and has not set that memory aside.
    scored = [workload.given for workload in workloads if not workload.generated]
    if (setup.shape.experts or isinstance(setup.shape, Qwen35)) and scored:
        logits = min(max(scored), PASS_TOKENS) * setup.shape.vocab
        utilization -= BYTES_A_LOGIT * logits / card_bytes
    if isinstance(setup.shape, DeepSeek):
        utilization = LATENT_UTILIZATION
    chosen: dict[str, Any] = {
        "skip_tokenizer_init": True,
        "max_logprobs": TOP_COUNT,
        "max_model_len": max(workload.positions for workload in workloads),
        "max_num_batched_tokens": PASS_TOKENS,
        "max_num_seqs": MOST_ROWS,
        # By default its CUDA graphs end at 512 rows, and Python launches a larger step's kernels.
        "max_cudagraph_capture_size": MOST_ROWS,
        "gpu_memory_utilization": round(utilization, 2),
    }
    if isinstance(setup.shape, Teacher):
        chosen |= teacher_settings(setup.shape)
    if setup.fp8:
        chosen["quantization"] = "fp8"
    if setup.fp8_cache:
        chosen["kv_cache_dtype"] = "fp8"
    if setup.cache_bytes:
        chosen["kv_cache_memory_bytes"] = setup.cache_bytes
        # By default it admits rows until the cache is full, and then evicts them again and again.
        chosen["watermark"] = 0.03
    return chosen


def task(
    workload: Workload, seed: int, logprobs: int | None, lengths: list[int] | None = None
) -> dict[str, Any]:
    """The rows that llmbatch gets with that seed. `lengths` take the place of stop tokens."""
    records = (record for record, _ in token_records(workload, Random(seed)))
    return {
        "rows": [record.get("input_ids") or record["prompt_token_ids"] for record in records],
        "most_generated": lengths or [workload.generated] * workload.rows,
        "stop_tokens": [] if lengths else stop_tokens(workload.shape, workload.mean_answer),
        "logprobs": logprobs,
    }


def warm_up(workload: Workload) -> dict[str, Any]:
    """Triton compiles a kernel when a step first has its size. With experts many kernels are
    Triton's, so all is rehearsed. Otherwise fewer or shorter rows will do."""
    lengths = None
    if workload.mean_answer:  # a batch that shrinks likewise
        lengths = [1 + row % WARM_UP_ANSWER for row in range(workload.rows)]
    elif workload.generated and not workload.shape.experts:
        given = min(workload.given, WARM_UP_PROMPT)
        workload = replace(workload, given=given, generated=WARM_UP_ANSWER)
    elif not workload.shape.experts:
        workload = replace(workload, rows=max(workload.rows // 8, 1))
    return task(workload, WARM_UP_SEED, TOP_COUNT, lengths)


def tasks(workloads: dict[str, Workload], lengths: Lengths) -> Iterator[dict[str, Any]]:
    """A warm-up has no label."""
    for name, workload in workloads.items():
        yield warm_up(workload)
        for repeat in range(workload.runs):
            told = lengths.get((workload, repeat))
            yield task(workload, repeat, TOP_COUNT, told) | {"label": [name, "vllm", repeat]}
        if "vllm-bare" in workload.peers:
            yield task(workload, 0, None) | {"label": [name, "vllm-bare", 0]}


def measure(
    python: str,
    chosen: dict[str, Any],
    workloads: dict[str, Workload],
    lengths: Lengths,
    report: Report,
) -> None:
    """Adds to the report what it finished, also if it then failed. `chosen` has its "model"."""
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as folder:
        orders, answers = Path(folder, "orders.jsonl"), Path(folder, "answers.jsonl")
        with orders.open("w") as file:
            print(json.dumps(chosen), file=file)
            file.writelines(json.dumps(one) + "\n" for one in tasks(workloads, lengths))
        answers.touch()
        script = Path(__file__).with_name("vllm_process.py")
        # What is set for the PyTorch peers is not for it.
        own = {key: value for key, value in os.environ.items() if key != "PYTORCH_ALLOC_CONF"}
        with gpu_activity() as samples:
            status = subprocess.run(
                [python, script, orders, answers], env=ENVIRONMENT | own, check=False
            ).returncode
        lines = [json.loads(line) for line in answers.read_text().splitlines()]
    report.vllm += [{"workloads": list(workloads)} | start for start in lines[:1]]
    for line in lines[1:]:
        workload, side, repeat = line["label"]
        busy = busy_share(samples, line["ended"], line["figures"]["work_seconds"])
        report.runs.append(Run(workload, side, repeat, line["figures"] | busy))
    if status != 0:
        report.failed.append(f"{', '.join(workloads)}, vllm")
