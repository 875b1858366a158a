"""Qwen3.5, gpt-oss and Gemma 4, whose layers are not all alike, and the work given to them."""

from dataclasses import dataclass, replace
from typing import Any

from common.workloads import (
    LEAST_POSITIONS,
    VLLM,
    WORKING_BYTES,
    Layer,
    Shape,
    Workload,
)

LINEAR_HEAD_SIZE = 128
MXFP4_BYTES = 17 / 32  # of a weight, with its share of a scale
GIVEN = GENERATED = 128


@dataclass(frozen=True)
class Teacher(Shape):
    period: int = 1  # the last of so many layers attends to the whole row
    rows: int = 0  # that generate at once, which a card must have room for

    def layer_types(self, local: str) -> list[str]:
        return ([local] * (self.period - 1) + ["full_attention"]) * (self.layers // self.period)

    def local_layer(self) -> Layer:
        raise NotImplementedError

    def global_layer(self) -> Layer:
        return self.layer()

    def all_layers(self) -> list[Layer]:
        turn = [self.local_layer()] * (self.period - 1) + [self.global_layer()]
        return turn * (self.layers // self.period)

    @property
    def expert_weight_bytes(self) -> float:
        return 2

    def held_bytes(self, layer: Layer) -> float:
        """For each generating row, by the side that holds more."""
        return layer.row_bytes(GIVEN + GENERATED)

    def fitted(self, card_bytes: int) -> "Teacher":
        """With the whole periods that fit. Scoring gets the same, for one start of vLLM."""
        experts = self.experts * 3 * self.mlp * self.hidden * self.expert_weight_bytes
        period_bytes = sum(
            2 * layer.weights + experts + self.rows * self.held_bytes(layer)
            for layer in self.all_layers()[: self.period]
        )
        room = card_bytes - WORKING_BYTES - 2 * 2 * self.vocab * self.hidden
        return replace(self, layers=min(self.layers, int(room // period_bytes) * self.period))

    def shrunk(self) -> "Teacher":
        small = replace(self, hidden=64, mlp=64, heads=4, kv_heads=2, head_size=32, vocab=1024)
        experts, active = min(self.experts, 8), min(self.active_experts, 2)
        return replace(small, layers=self.period, experts=experts, active_experts=active)


@dataclass(frozen=True)
class Qwen35(Teacher):
    key_heads: int = 16
    value_heads: int = 32

    def config(self, positions: int = LEAST_POSITIONS) -> dict[str, Any]:
        """vLLM knows it only inside the multimodal model, whose vision tower it can leave out."""
        pairs = self.head_size // 8
        text = self.common_config(positions) | {
            "model_type": f"{self.family}_text",
            "layer_types": self.layer_types("linear_attention"),
            "linear_num_key_heads": self.key_heads,
            "linear_num_value_heads": self.value_heads,
            "linear_key_head_dim": LINEAR_HEAD_SIZE,
            "linear_value_head_dim": LINEAR_HEAD_SIZE,
            "linear_conv_kernel_dim": 4,
            "mamba_ssm_dtype": "float32",
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": self.rope_theta,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [(pairs + axis) // 3 for axis in (2, 1, 0)],
            },
        }
        if self.experts:
            text |= {"num_experts": self.experts, "num_experts_per_tok": self.active_experts}
            text |= {"moe_intermediate_size": self.mlp, "shared_expert_intermediate_size": self.mlp}
        return {
            "model_type": self.family,
            "architectures": [f"Qwen3_5{'Moe' * bool(self.experts)}ForConditionalGeneration"],
            "tie_word_embeddings": self.tied,
            "text_config": text,
            "vision_config": {"out_hidden_size": self.hidden, "deepstack_visual_indexes": []},
        }

    def with_shared_expert(self, layer: Layer) -> Layer:
        shared = self.mlp_matrices() if self.experts else []
        return layer._replace(matrices=layer.matrices + shared)

    def local_layer(self) -> Layer:
        keys, values = self.key_heads * LINEAR_HEAD_SIZE, self.value_heads * LINEAR_HEAD_SIZE
        inputs = 2 * (keys + values + self.value_heads)
        layer = self.layer([(inputs, self.hidden), (self.hidden, values)])
        state_bytes = 4 * values * LINEAR_HEAD_SIZE
        return self.with_shared_expert(layer._replace(token_bytes=0, state_bytes=state_bytes))

    def global_layer(self) -> Layer:
        (qkv, _), output = self.attention_matrices()
        gates = self.heads * self.head_size
        return self.with_shared_expert(self.layer([(qkv + gates, self.hidden), output]))

    def held_bytes(self, layer: Layer) -> float:
        """vLLM makes a page of its KV cache as large as a state."""
        return max(Teacher.held_bytes(self, layer), self.local_layer().state_bytes)

    def shrunk(self) -> "Teacher":
        return Teacher.shrunk(replace(self, key_heads=1, value_heads=2))


@dataclass(frozen=True)
class GptOss(Teacher):
    window: int = 128

    def config(self, positions: int = LEAST_POSITIONS) -> dict[str, Any]:
        """Its positions follow from YaRN's settings."""
        original, factor = 4096, 32
        unpacked = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
        return self.common_config(max(positions, original * factor)) | {
            "model_type": self.family,
            "architectures": ["GptOssForCausalLM"],
            "layer_types": self.layer_types("sliding_attention"),
            "sliding_window": self.window,
            "attention_bias": True,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
            "swiglu_limit": 7.0,
            "rope_theta": self.rope_theta,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": float(factor),
                "original_max_position_embeddings": original,
                "beta_fast": 32.0,
                "beta_slow": 1.0,
                "truncate": False,
            },
            "quantization_config": {
                "quant_method": "mxfp4",
                "modules_to_not_convert": [*unpacked, "lm_head"],
            },
        }

    def local_layer(self) -> Layer:
        return self.layer()._replace(window=self.window)

    @property
    def expert_weight_bytes(self) -> float:
        return MXFP4_BYTES


@dataclass(frozen=True)
class Gemma4(Teacher):
    """A global layer has heads twice as wide and a quarter as many for its keys, which also serve
    as its values."""

    window: int = 1024

    def global_sizes(self) -> dict[str, int]:
        return {
            "global_head_dim": 2 * self.head_size,
            "num_global_key_value_heads": max(self.kv_heads // 4, 1),
        }

    def config(self, positions: int = LEAST_POSITIONS) -> dict[str, Any]:
        proportional = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        config = self.common_config(positions) | self.global_sizes()
        return config | {
            "model_type": self.family,
            "architectures": ["Gemma4ForCausalLM"],
            "layer_types": self.layer_types("sliding_attention"),
            "sliding_window": self.window,
            "attention_k_eq_v": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "rope_parameters": {
                "full_attention": proportional | {"rope_theta": self.rope_theta},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
            # Or Transformers makes head_dim a setting of each layer, which vLLM 0.26 cannot read.
            "per_layer_config": None,
        }

    def local_layer(self) -> Layer:
        return self.layer()._replace(window=self.window)

    def global_layer(self) -> Layer:
        size, kv_heads = self.global_sizes().values()
        matrices = [((self.heads + kv_heads) * size, self.hidden), (self.hidden, self.heads * size)]
        return self.layer(matrices)._replace(token_bytes=2 * 2 * kv_heads * size)


QWEN35_27B = Qwen35(
    5120, 17408, 64, 24, 4, 256, 248320, 1e7, "qwen3_5", period=4, rows=128, value_heads=48
)
QWEN35_35B_A3B = Qwen35(2048, 512, 40, 16, 2, 256, 248320, 1e7, "qwen3_5_moe", period=4, rows=512)
QWEN35_35B_A3B = replace(QWEN35_35B_A3B, experts=256, active_experts=8)
GPT_OSS_20B = GptOss(2880, 2880, 24, 64, 8, 64, 201088, 1.5e5, "gpt_oss", period=2, rows=1024)
GPT_OSS_20B = replace(GPT_OSS_20B, experts=32, active_experts=4)
GPT_OSS_120B = replace(GPT_OSS_20B, layers=36, experts=128, rows=256)
GEMMA_4_31B = Gemma4(
    5376, 21504, 60, 32, 16, 256, 262144, 1e6, "gemma4_text", tied=True, period=6, rows=128
)

# The default share of the card would leave llmbatch none of WORKING_BYTES on 80 GB.
WHOLE_CARD = ("--gpu-memory-utilization=0.97",)


def both_tasks(name: str, shape: Teacher, scored_rows: int) -> dict[str, Workload]:
    scoring = Workload(scored_rows, 1024, shape=shape, peers=("limit", *VLLM), options=WHOLE_CARD)
    generating = replace(scoring, rows=shape.rows, given=GIVEN, generated=GENERATED)
    return {f"{name}-score": scoring, f"{name}-generate": generating}


TEACHER_WORKLOADS = {
    **both_tasks("qwen3.5-27b", QWEN35_27B, 128),
    **both_tasks("qwen3.5-35b-a3b", QWEN35_35B_A3B, 384),
    **both_tasks("gpt-oss-20b", GPT_OSS_20B, 256),
    **both_tasks("gemma-4-31b", GEMMA_4_31B, 96),
    # Uncapped, the cache would take whatever the card has, and hide an error in the rest.
    "gpt-oss-120b": Workload(
        GPT_OSS_120B.rows,
        GIVEN,
        GENERATED,
        GPT_OSS_120B,
        checks_plan=True,
        peers=("limit",),
        options=(f"--kv-cache-memory-bytes={5 * 2**30}",),
    ),
}
