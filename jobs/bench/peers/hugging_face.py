"""The peer that most people run: Transformers in bf16. It pads nothing and writes no file."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from common.workloads import PASS_TOKENS, TOP_COUNT, Workload
from peers.timing import device, seconds_once, seconds_sustained

Experts = Callable[..., torch.Tensor]


class FastestExperts:
    """Runs the faster of Transformers' grouped_mm and eager experts, as timed at the first call
    with each number of tokens. Its other kinds need kernels from the hub, or, as batched_mm, copy
    an expert's weights for every token; generate() would decode with that one on a GPU."""

    def __init__(self) -> None:
        self.chosen: dict[int, Experts] = {}

    @staticmethod
    def choose(module: Any, *routed: torch.Tensor) -> Experts:
        kinds: dict[str, Experts] = {
            "grouped_mm": ALL_EXPERTS_FUNCTIONS["grouped_mm"],
            "eager": inspect.unwrap(type(module).forward),
        }
        seconds = {
            name: seconds_sustained(partial(kind, module, *routed), 0.1)
            for name, kind in kinds.items()
        }
        times = ", ".join(f"{name} {1000 * seconds[name]:.2f} ms" for name in kinds)
        print(f"Transformers' experts on {len(routed[0]):,} tokens: {times}", flush=True)
        return kinds[min(kinds, key=seconds.__getitem__)]

    def __call__(self, module: Any, *routed: torch.Tensor) -> torch.Tensor:
        """`routed` is the tokens, their experts and those experts' weights."""
        tokens, most = len(routed[0]), 2 * PASS_TOKENS
        if tokens > most:
            # All prompts at once would run out of memory, and so halve the batch that decodes.
            pieces = zip(*(tensor.split(most) for tensor in routed), strict=True)
            return torch.cat([self(module, *piece) for piece in pieces])
        if tokens not in self.chosen:
            self.chosen[tokens] = self.choose(module, *routed)
        return self.chosen[tokens](module, *routed)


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
    config = AutoConfig.for_model(**workload.shape.config())
    with device():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        tokens = torch.randint(workload.shape.vocab, (workload.rows, workload.given))
    if workload.shape.experts:
        ALL_EXPERTS_FUNCTIONS["fastest"] = FastestExperts()
        model.set_experts_implementation("fastest")
    # cuDNN's attention would make a new plan for each length of the cache.
    torch.backends.cuda.enable_cudnn_sdp(not workload.generated)
    if workload.generated:
        return measure_generating(model, tokens, workload.generated)
    batch = tokens[: workload.rows_a_pass]
    seconds = seconds_sustained(lambda: fetch_top(model(batch, use_cache=False).logits))
    return {"rate": batch.numel() / seconds}
