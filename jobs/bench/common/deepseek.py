"""A few layers at DeepSeek-R1's full width, in FP8 as published, and the work given to them."""

from dataclasses import dataclass, replace
from typing import Any

from common.teachers import Teacher, both_tasks
from common.workloads import LEAST_POSITIONS, VLLM, Layer, Workload

LATENT_SIZE, ROTARY_SIZE = 512, 64
FP8_BLOCK = 128
DENSE_LAYERS = 1


@dataclass(frozen=True)
class DeepSeek(Teacher):
    query_rank: int = 1536
    dense_mlp: int = 18432
    groups: int = 8

    def config(self, positions: int = LEAST_POSITIONS) -> dict[str, Any]:
        """Its positions follow from YaRN's settings."""
        original, factor = 4096, 40
        config = self.common_config(max(positions, original * factor))
        del config["head_dim"]
        return config | {
            "model_type": self.family,
            "architectures": ["DeepseekV3ForCausalLM"],
            "q_lora_rank": self.query_rank,
            "kv_lora_rank": LATENT_SIZE,
            "qk_nope_head_dim": self.head_size,
            "qk_rope_head_dim": ROTARY_SIZE,
            "v_head_dim": self.head_size,
            "first_k_dense_replace": DENSE_LAYERS,
            "intermediate_size": self.dense_mlp,
            "moe_intermediate_size": self.mlp,
            "moe_layer_freq": 1,
            "n_routed_experts": self.experts,
            "n_shared_experts": 1,
            "num_experts_per_tok": self.active_experts,
            "n_group": self.groups,
            "topk_group": self.groups // 2,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "routed_scaling_factor": 2.5,
            "rope_theta": self.rope_theta,
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": float(factor),
                "original_max_position_embeddings": original,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
            },
            "quantization_config": {
                "quant_method": "fp8",
                "activation_scheme": "dynamic",
                "weight_block_size": [FP8_BLOCK] * 2,
            },
        }

    def projections(self) -> dict[str, tuple[int, int]]:
        """Attention's, by their names in a checkpoint."""
        return {
            "q_a_proj": (self.query_rank, self.hidden),
            "q_b_proj": (self.heads * (self.head_size + ROTARY_SIZE), self.query_rank),
            "kv_a_proj_with_mqa": (LATENT_SIZE + ROTARY_SIZE, self.hidden),
            "kv_b_proj": (2 * self.heads * self.head_size, LATENT_SIZE),
            "o_proj": (self.hidden, self.heads * self.head_size),
        }

    @property
    def layer_cache_bytes(self) -> int:
        return 2 * (LATENT_SIZE + ROTARY_SIZE)

    def dense(self) -> "DeepSeek":
        return replace(self, mlp=self.dense_mlp, experts=0)

    def all_layers(self) -> list[Layer]:
        attention = list(self.projections().values())
        with_shared_expert = self.layer(attention + self.mlp_matrices())
        rest = [with_shared_expert] * (self.layers - DENSE_LAYERS)
        return [self.dense().layer(attention)] * DENSE_LAYERS + rest

    def body_weights(self, experts: int) -> int:
        return super().body_weights(experts) - DENSE_LAYERS * experts * 3 * self.mlp * self.hidden

    @property
    def expert_weight_bytes(self) -> float:
        return 1

    def shrunk(self) -> "Teacher":
        small = Teacher.shrunk(replace(self, query_rank=32, dense_mlp=128, groups=2))
        return replace(small, layers=DENSE_LAYERS + 1, kv_heads=small.heads)


DEEPSEEK_R1 = DeepSeek(7168, 2048, 4, 128, 128, 128, 129280, 1e4, "deepseek_v3", rows=1024)
DEEPSEEK_R1 = replace(DEEPSEEK_R1, experts=256, active_experts=8)


def deepseek_workloads() -> dict[str, Workload]:
    """The reference has no FP8, so vLLM is the only peer. Attention counts most in long rows."""
    short = {
        name: replace(workload, peers=VLLM)
        for name, workload in both_tasks("deepseek-r1", DEEPSEEK_R1, 256).items()
    }
    score, generate = short.values()
    return short | {
        "deepseek-r1-score-8192": replace(score, rows=32, given=8192),
        "deepseek-r1-generate-4096": replace(generate, rows=128, given=4096, generated=1024),
    }
