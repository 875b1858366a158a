"""What Transformers computes. Only the tests that may use PyTorch import this."""

import json
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
import transformers

from support import fp8, multimodal
from support.accuracy import NEAR_TIE

transformers.logging.disable_progress_bar()


def load(folder, dtype=torch.float32, device="cpu"):
    # Transformers' fused attention leaves a soft cap out.
    config = transformers.AutoConfig.from_pretrained(folder)
    is_capped = getattr(config, "attn_logit_softcapping", 0)
    is_packed = "mxfp4" in str(getattr(config, "quantization_config", None))
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = (
        transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    )
    model, report = kind.from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation="eager" if dtype == torch.float32 or is_capped else None,
        experts_implementation="eager",
        output_loading_info=True,
        **{"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_packed else {},
    )
    # Text needs no vision tower, and the tiny checkpoints have none.
    seeing = tuple(f"model.{tower}." for tower in multimodal.TOWERS)
    for keys in ("missing_keys", "unexpected_keys"):
        report[keys] = [key for key in report[keys] if not key.startswith(seeing)]
    assert not any(report.values()), report
    # MXFP4 is widened to bfloat16, whatever was asked for.
    for name, weights in model.named_parameters():
        if is_packed and name.endswith("_proj"):
            weights.data = weights.data.to(dtype)
    return model.to(device)


def rewrite(folder, new_folder, change):
    """A copy of a model that declares no quantisation, with the tensors that `change` returns."""
    folder, new_folder = Path(folder), Path(new_folder)
    tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= safetensors.torch.load_file(path)
    new_folder.mkdir()
    safetensors.torch.save_file(change(tensors), new_folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (new_folder / "config.json").write_text(json.dumps(config))
    return new_folder


def widened(folder, new_folder, scheme_name):
    """An FP8 checkpoint of fp8.py as the float32 weights that PyTorch takes it to mean."""
    scheme = fp8.SCHEMES[scheme_name]

    def widen(weights, scales):
        (*planes, rows, columns), (down, across) = weights.shape, scheme.block_of(weights.shape)
        grid = scales.float().reshape(*planes, -(-rows // down), -(-columns // across))
        spread = grid.repeat_interleave(down, -2).repeat_interleave(across, -1)
        return weights.float() * spread[..., :rows, :columns]

    def change(tensors):
        return {
            name: widen(tensor, tensors[name + scheme.scale_name])
            if tensor.dtype == torch.float8_e4m3fn
            else tensor
            for name, tensor in tensors.items()
            if "_scale" not in name
        }

    return rewrite(folder, new_folder, change)


def through_fp8(values, scale=None):
    """Rounds to E4M3 and back. Without a scale, each row has its own."""
    wide = values.float()
    # CUDA would multiply by a plain number's reciprocal, and ties would then round the other way.
    maximum = wide.new_full((), fp8.MAXIMUM)
    scale = scale or (wide.abs().amax(-1, keepdim=True) / maximum).clamp(min=1e-30)
    narrow = (wide / scale).clamp(-fp8.MAXIMUM, fp8.MAXIMUM).to(torch.float8_e4m3fn)
    return narrow.float() * scale


def is_rounded_at_load(name, tensor):
    is_router = name.endswith((".gate.weight", ".router.proj.weight"))
    return ".layers." in name and tensor.ndim > 1 and not is_router and "kv_b_proj" not in name


def rounded(folder, new_folder):
    """A 16-bit checkpoint as the float32 weights that `--quantization fp8` must make of it."""

    def change(tensors):
        return {
            name: through_fp8(tensor) if is_rounded_at_load(name, tensor) else tensor
            for name, tensor in tensors.items()
        }

    return rewrite(folder, new_folder, change)


class _RoundedInputs(torch.overrides.TorchFunctionMode):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def __torch_function__(self, function, _, arguments=(), keywords=None):
        if function is torch.nn.functional.linear:
            inputs, *rest = arguments
            arguments = (through_fp8(inputs, self.scale).to(inputs.dtype), *rest)
        return function(*arguments, **keywords or {})


def round_inputs(model, scheme):
    """Makes the model round each token's input to a product as FP8 tensor cores need it. A layer's
    experts are one module, whose inner products no hook would see. Returns how many changed."""
    count = 0
    for name, module in model.named_modules():
        weights = [f"{name}.{own}" for own, _ in module.named_parameters(recurse=False)]
        if any(map(scheme.rounds_input, weights)):
            module.forward = partial(_call_within, scheme.input_scale(weights[0]), module.forward)
            count += 1
    return count


def _call_within(scale, forward, *arguments, **keywords):
    with _RoundedInputs(scale):
        return forward(*arguments, **keywords)


class _Fp8Cache:
    """Keeps nothing, and gives keys and values back as an FP8 KV cache would."""

    def update(self, keys, values, *_arguments, **_keywords):
        return self.round(keys), self.round(values)

    @staticmethod
    def round(heads):
        greatest = heads.double().abs().amax(-1, keepdim=True)
        scales = 2 ** (greatest / fp8.MAXIMUM).log2().ceil().clamp(min=-15)
        narrow = (heads / scales).float().to(torch.float8_e4m3fn)
        return (narrow.float() * scales).to(heads.dtype)


def round_cache(model):
    """Makes the model attend to what `--kv-cache-dtype fp8` stores, and returns it."""

    def swap_cache(_, arguments, keywords):
        name = "cache" if "cache" in keywords else "past_key_values"  # Transformers renames it
        return arguments, keywords | {name: _Fp8Cache()}

    for name, module in model.named_modules():
        if name.endswith(".self_attn"):
            module.register_forward_pre_hook(swap_cache, with_kwargs=True)
    return model


def routers(model):
    ends = ("topkrouter", "gemma4textrouter")
    return [part for part in model.modules() if type(part).__name__.lower().endswith(ends)]


def router_logits(router, output):
    """Gemma 4's router gives only their softmax."""
    if not hasattr(router, "per_expert_scale"):
        return output[0]
    logits = output[0].float().log()
    return logits - logits.mean(-1, keepdim=True)


def correction_bias(router, arguments):
    """Of a sigmoid router, which owns it or is given it, or else None."""
    given = arguments[1] if len(arguments) > 1 else None
    return getattr(router, "e_score_correction_bias", given)


def router_ranks(router, arguments, logits):
    """What a router chooses experts by. A sigmoid's scores are stretched to the slope of logits."""
    bias = correction_bias(router, arguments)
    return logits.float() if bias is None else 4 * (logits.float().sigmoid() + bias)


def _gaps(ranks, count):
    if count == ranks.shape[-1]:
        return torch.full([len(ranks)], torch.inf)
    last, runner_up = ranks.topk(count + 1).values[:, -2:].T
    return last - runner_up


@torch.no_grad()
def distributions(model, tokens, first=1):
    """The log-distribution of each token from position `first` on, as a tensor of float32."""
    ids = torch.tensor([[int(token) for token in tokens]], device=model.device)
    return model(ids, use_cache=False).logits[0, first - 1 : -1].float().log_softmax(-1)


def divergences(reference, other):
    """Each target's KL. Normalised again in float64, since float32's rounding is as large as
    float16's divergence."""
    reference, other = reference.double().log_softmax(-1), other.double().log_softmax(-1)
    return (reference.exp() * (reference - other)).sum(-1)


def near_ties(model, tokens, first=1):
    """The indices among distributions() of those whose token, in some layer, nearly chose another
    expert."""
    gaps = [torch.full([len(tokens)], torch.inf)]

    def note(router, arguments, output):
        ranks = router_ranks(router, arguments, router_logits(router, output))
        if getattr(router, "topk_group", 1) < getattr(router, "num_group", 1):
            groups = ranks.unflatten(-1, (router.num_group, -1))
            sums = groups.topk(2).values.sum(-1)
            gaps.append(_gaps(sums, router.topk_group))
            is_left_out = sums < sums.topk(router.topk_group).values[:, -1:]
            ranks = groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
        gaps.append(_gaps(ranks, output[2].shape[-1]))

    hooks = [router.register_forward_hook(note) for router in routers(model)]
    if hooks:
        distributions(model, tokens)
    for hook in hooks:
        hook.remove()
    return (torch.stack(gaps).amin(0)[first - 1 : -1] < NEAR_TIE).nonzero()[:, 0].numpy()


def greedy(model, prompt, count, stop=()):
    """The prompt and up to `count` best next tokens."""
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(distributions(model, [*tokens, 0], len(tokens)).argmax()))
        if tokens[-1] in stop:
            break
    return tokens


def sampling_odds(model, prompt, settings):
    """The probabilities from which generate() draws the token after the prompt."""
    output = model.generate(
        torch.tensor([prompt]),
        attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
        do_sample=True,
        max_new_tokens=1,
        output_scores=True,
        return_dict_in_generate=True,
        pad_token_id=0,
        **{"top_k": 0} | settings,
    )
    return output.scores[0][0].softmax(-1).numpy()
