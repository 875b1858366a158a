"""FP8 checkpoints in the schemes that are published, made with NumPy alone."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

MAXIMUM = 448
EXTRA_SCALE = 0.05
_INPUT_SCALES = ("input_scale", "activation_scale")
# The values of E4M3's bytes 0 to 126. The byte 127 is NaN, and the top bit is the sign.
_VALUES = np.array([(b % 8 + 8 * (b > 7)) * 2.0 ** (max(b // 8, 1) - 10) for b in range(127)])


class Stored(NamedTuple):
    """A tensor that has a type of its own, whatever the checkpoint's."""

    dtype: str
    values: np.ndarray


def encode(values):
    nearest = np.searchsorted((_VALUES[:-1] + _VALUES[1:]) / 2, np.abs(values))
    return (nearest + 128 * (values < 0)).astype(np.uint8)


@dataclass(frozen=True)
class Scheme:
    block: tuple  # the rows and columns that share a scale; None for all
    declaration: dict
    scale_name: str = "_scale"
    scale_dtype: str = "float32"
    scale_shape: object = np.asarray  # from [..., blocks down, blocks across]
    modules: str = r"_proj|\.w\d"  # an expression for those that are FP8
    extras: dict = field(default_factory=dict)  # a module's end, and a scale that stands beside it
    file: str = "config.json"
    is_weight_only: bool = False

    def block_of(self, shape):
        return [side or size for side, size in zip(self.block, shape[-2:], strict=True)]

    def rounds_input(self, name):
        """Whether FP8 tensor cores take this weight's product. q, k and v are one matrix."""
        stack = [re.sub(r"\.[qkv]_proj", f".{letter}_proj", name) for letter in "qkv"]
        is_fp8 = all(re.search(self.modules, member) for member in stack)
        fits = self.block[1] is None or all(side % 32 == 0 for side in self.block)
        is_fp8 = is_fp8 and "kv_b_proj" not in name  # a device widens it
        is_product = "_proj" in name and not name.endswith("bias")
        return is_fp8 and fits and is_product and not self.is_weight_only

    def input_scale(self, name):
        ends = [end for end, extra in self.extras.items() if extra in _INPUT_SCALES]
        return EXTRA_SCALE if any(f"{end}." in name for end in ends) else None


def _compressed_tensors(ignore, inputs, **weights):
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | weights,
        "input_activations": inputs and fp8 | inputs,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignore,
    }


def _modelopt(algorithm):
    settings = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"}
    return {
        "producer": {"name": "modelopt"},
        "quantization": settings | {"exclude_modules": ["lm_head", "model.layers.1.mlp*"]},
    }


# What `--quantization fp8` makes.
AT_LOAD = Scheme((1, None), {})
_MODELOPT = {"file": "hf_quant_config.json", "modules": r"attn\.._proj|0\.mlp\.\w+_proj"}
_WIDE_IN_QWEN3_5 = ["linear_attn.conv1d", "linear_attn.in_proj_a", "linear_attn.in_proj_b"]
_WIDE_IN_QWEN3_5 += ["mlp.gate", "mlp.shared_expert_gate"]
SCHEMES = {
    "blocks": Scheme(
        (128, 128),
        {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": [
                "lm_head",
                "model.layers.0.mlp.gate",
                "model.layers.1.mlp.gate",
            ],
        },
        "_scale_inv",
        "bfloat16",
    ),
    # The gates of Gated DeltaNet and of the shared expert stay wide.
    "qwen3.5": Scheme(
        (128, 128),
        {
            "quant_method": "fp8",
            "activation_scheme": "dynamic",
            "weight_per_tensor": False,
            "act_per_tensor": False,
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["lm_head", "model.language_model.embed_tokens", "mtp.fc"]
            + [
                f"model.language_model.layers.{layer}.{module}"
                for layer in range(3)
                for module in _WIDE_IN_QWEN3_5
            ],
        },
        "_scale_inv",
        "bfloat16",
        modules=r"_proj(?!_[ab]\.)",
    ),
    "minimax": Scheme(
        (128, 128),
        {
            "quant_method": "fp8",
            "fmt": "float8_e4m3fn",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
        "_scale_inv",
    ),
    "deepseek": Scheme(
        (128, 128),
        {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
        },
        "_scale_inv",
    ),
    # As Ministral 3 and Devstral 2 are published.
    "static": Scheme(
        (None, None),
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "lm_head"],
        },
        "_scale_inv",
        "bfloat16",
        np.squeeze,
        extras={"_proj": "activation_scale"},
    ),
    "channels": Scheme(
        (1, None),
        _compressed_tensors(
            ["lm_head", r"re:.*\.\d+\.self_attn\.o_proj$"],
            {"strategy": "token", "dynamic": True},
            strategy="channel",
        ),
        scale_dtype="bfloat16",
        modules=r"(?<!\.o)_proj|\.w\d",
    ),
    # Also the head and the routers, which a device widens, and only two of q, k and v.
    "tensors": Scheme(
        (None, None),
        _compressed_tensors(["re:.*k_proj"], {"strategy": "tensor"}, strategy="tensor"),
        scale_shape=lambda scales: scales[..., 0],
        modules=r"(?<!\.k)_proj|\.w\d|lm_head|\.gate\.",
        extras={"q_proj": "input_scale", "self_attn": "k_scale"},
    ),
    "uneven-blocks": Scheme(
        (24, 40),
        _compressed_tensors([], None, strategy="block", block_structure=[24, 40]),
        is_weight_only=True,
        modules=r"_proj|lm_head",
    ),
    "modelopt": Scheme(
        (None, None),
        _modelopt("FP8"),
        scale_shape=np.squeeze,
        extras={"_proj": "input_scale", "k_proj": "k_scale", "v_proj": "v_scale"},
        **_MODELOPT,
    ),
    "modelopt-channels": Scheme(
        (1, None), _modelopt("FP8_PER_CHANNEL_PER_TOKEN"), scale_shape=np.squeeze, **_MODELOPT
    ),
    "modelopt-blocks": Scheme(
        (128, 128),
        _modelopt("fp8_pb_wo"),
        scale_shape=lambda s: s[:, None, :, None],
        is_weight_only=True,
        **_MODELOPT,
    ),
    "fbgemm": Scheme(
        (1, None),
        {"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["lm_head", "self_attn"]},
        modules=r"mlp\.\w+_proj",
    ),
}


def _quantize(weights, block, random):
    """The scales are well above what they need be, each by its own factor, so that none could pass
    for another."""
    scales = np.abs(weights)
    for axis, side in zip((-2, -1), block, strict=True):
        scales = np.maximum.reduceat(scales, np.arange(0, weights.shape[axis], side), axis)
    scales = scales / MAXIMUM * random.uniform(1, 4, scales.shape)
    rows, columns = weights.shape[-2:]
    spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
    return encode(weights / spread), scales


def quantize(tensors, scheme):
    """Changes the dict in place."""
    random = np.random.RandomState(0)
    for name, weights in list(tensors.items()):
        if weights.ndim > 1 and re.search(scheme.modules, name):
            encoded, scales = _quantize(weights, scheme.block_of(weights.shape), random)
            tensors[name] = Stored("float8", encoded)
            tensors[name + scheme.scale_name] = Stored(
                scheme.scale_dtype, scheme.scale_shape(scales)
            )
            for end, extra in scheme.extras.items():
                if module := re.match(rf".*{end}\.", name):
                    tensors[module[0] + extra] = Stored("float32", np.array(EXTRA_SCALE))
