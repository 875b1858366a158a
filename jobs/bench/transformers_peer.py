"""The peer that most people run: Transformers in bf16. It pads nothing and writes no file."""

from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from timing import device, seconds_once, seconds_sustained
from workloads import TOP_COUNT, Workload


def fetch_top(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    logprobs, ids = logits.float().log_softmax(-1).topk(TOP_COUNT)
    return logprobs.half().cpu(), ids.int().cpu()


def generate(model: Any, prompts: torch.Tensor, count: int) -> None:
    def record(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        fetch_top(logits)
        return logits

    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=count,
        do_sample=True,
        top_k=0,
        pad_token_id=0,
        logits_processor=[record],
    )


def measure_generating(model: Any, prompts: torch.Tensor, count: int) -> dict[str, float]:
    """With the largest half, quarter and so on of the batch that the device has room for."""
    while True:
        try:
            generate(model, prompts, 2)
            seconds = seconds_once(partial(generate, model, prompts, count))
            return {"rate": len(prompts) * count / seconds, "rows": len(prompts)}
        except torch.OutOfMemoryError:
            if len(prompts) == 1:
                raise
            prompts = prompts[: len(prompts) // 2]


def measure(workload: Workload) -> dict[str, float]:
    config = LlamaConfig.from_dict(workload.shape.config())
    with device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(workload.shape.vocab, (workload.rows, workload.given))
    # cuDNN's attention would make a new plan for each length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(not workload.generated)
    if workload.generated:
        return measure_generating(model, tokens, workload.generated)
    batch = tokens[: workload.rows_a_pass]
    seconds = seconds_sustained(lambda: fetch_top(model(batch, use_cache=False).logits))
    return {"rate": batch.numel() / seconds}
