"""What the benchmark runs: models' shapes, and the work given to them."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

TOP_COUNT = 64
# The most tokens and rows in a step: llmbatch's own on a GPU, which every side is given.
PASS_TOKENS, MOST_ROWS = 8448, 1024
LEAST_POSITIONS = 8192
# Of a card's memory, for all but weights and cache. It is enough for llmbatch and for the peers.
WORKING_BYTES = 8 * 2**30
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
}


Matrices = list[tuple[int, int]]  # rows and columns


class Layer(NamedTuple):
    matrices: Matrices  # that every token meets, so without the experts
    token_bytes: int  # of cache
    window: float = math.inf
    state_bytes: int = 0  # of a recurrent layer

    @property
    def weights(self) -> int:
        return sum(rows * columns for rows, columns in self.matrices)

    def row_bytes(self, length: float) -> float:
        return self.state_bytes + min(length, self.window) * self.token_bytes


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int  # with experts, the width of each
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    rope_theta: float = 5e5
    family: str = "llama"
    tied: bool = False
    experts: int = 0
    active_experts: int = 0  # for each token
    fp8_block: int = 0  # the side of the squares of FP8 weights that share a scale

    def common_config(self, positions: int) -> dict[str, Any]:
        return {
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": positions,
            "tie_word_embeddings": self.tied,
            "eos_token_id": None,
        }

    def config(self, positions: int = LEAST_POSITIONS) -> dict[str, Any]:
        """Its config.json."""
        config = self.common_config(positions) | {
            "model_type": self.family,
            "architectures": [ARCHITECTURES[self.family]],
            "rope_theta": self.rope_theta,
        }
        if self.family == "mixtral":
            config |= {"num_local_experts": self.experts}
        elif self.family == "qwen3_moe":
            config |= {"num_experts": self.experts, "moe_intermediate_size": self.mlp}
            config |= {"norm_topk_prob": True}
        if self.experts:
            config |= {"num_experts_per_tok": self.active_experts}
        if self.fp8_block:
            block = [self.fp8_block] * 2
            config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
        return config

    def attention_matrices(self) -> Matrices:
        qkv = (self.heads + 2 * self.kv_heads) * self.head_size
        return [(qkv, self.hidden), (self.hidden, self.heads * self.head_size)]

    def mlp_matrices(self) -> Matrices:
        return [(2 * self.mlp, self.hidden), (self.hidden, self.mlp)]

    def layer(self, attention: Matrices | None = None) -> Layer:
        rest = [(self.experts, self.hidden)] if self.experts else self.mlp_matrices()
        return Layer((attention or self.attention_matrices()) + rest, self.layer_cache_bytes)

    def all_layers(self) -> list[Layer]:
        return [self.layer()] * self.layers

    def body_weights(self, experts: int) -> int:
        """How many its layers have, counting that many of each one's experts."""
        in_experts = experts * 3 * self.mlp * self.hidden
        return sum(layer.weights + in_experts for layer in self.all_layers())

    def weights(self, experts: int) -> int:
        """Those of the layers and the output head."""
        return self.body_weights(experts) + self.vocab * self.hidden

    def shrunk(self) -> "Shape":
        experts: dict[str, Any] = {"experts": 4, "active_experts": 2} if self.experts else {}
        return replace(TINY, family=self.family, **experts)

    @property
    def layer_cache_bytes(self) -> int:
        """For each token."""
        return 2 * 2 * self.kv_heads * self.head_size


LLAMA_3_8B = Shape(4096, 14336, layers=32, heads=32, kv_heads=8, head_size=128, vocab=128256)
QWEN3_06B = Shape(1024, 3072, 28, 16, 8, 128, 151936, 1e6, family="qwen3", tied=True)
QWEN3_32B = Shape(5120, 25600, 64, 64, 8, 128, 151936, 1e6, family="qwen3")
MIXTRAL_8X7B = Shape(
    4096, 14336, 32, 32, 8, 128, 32000, 1e6, "mixtral", experts=8, active_experts=2
)
QWEN3_30B_A3B = Shape(
    2048, 768, 48, 32, 4, 128, 151936, 1e6, "qwen3_moe", experts=128, active_experts=8
)
# Its checkpoint fits a small disk, and an 80 GB card beside the logits of a whole step.
HALF_QWEN3_30B_A3B = replace(QWEN3_30B_A3B, layers=24)
TINY = Shape(64, 128, layers=2, heads=4, kv_heads=2, head_size=16, vocab=1024)


class Variant(NamedTuple):
    """A further run of llmbatch on a workload."""

    options: str = ""
    fp8_block: int = 0
    reads_output: bool = False  # its input is the folder that the plain job makes


VARIANTS = {
    "k-1024": Variant("--logprobs=1024"),
    "top-p": Variant("--top-p=0.9"),
    "penalties": Variant(
        "--presence-penalty=1.5 --frequency-penalty=0.1 --repetition-penalty=1.05"
    ),
    "eager": Variant("--enforce-eager"),
    "static": Variant("--refill=false"),
    "unshared": Variant("--no-prefix-sharing"),
    "mass": Variant("--mass=0.99"),
    "draws": Variant("--draws=50"),
    "kd-temperatures": Variant("--kd-temperatures=2,4"),
    "query-ids": Variant("--query-ids=16", reads_output=True),
    "fp8": Variant("--quantization=fp8"),
    "float16": Variant("--dtype=float16"),
    "fp8-cache": Variant("--kv-cache-dtype=fp8"),
    "fp8-blocks": Variant(fp8_block=128),
}


class Setup(NamedTuple):
    """What an engine is started with, and cannot change afterwards."""

    shape: Shape
    fp8: bool
    fp8_cache: bool
    cache_bytes: int  # 0: what is free


@dataclass(frozen=True)
class Workload:
    rows: int
    given: int  # tokens a row
    generated: int = 0  # the most tokens a row; 0 scores the given ones
    shape: Shape = LLAMA_3_8B
    ragged: tuple[int, int] | None = None  # rows' lengths, uniform, in place of `given`
    mean_answer: int = 0  # one id in so many is a stop token, so no side can foresee an end
    # In a single run the luck of each side's longest answer would decide the ratio. With this, vLLM
    # is told to make answers as long as llmbatch's turned out.
    same_lengths: bool = False
    cache_share: float = 0  # of the cache that all its answers would take at their peak
    fp8: bool = False  # weights
    fp8_cache: bool = False
    prefix: int = 0  # tokens that all rows start with, and that are not scored
    text: bool = False  # rows are text, of about `given` tokens
    stored: bool = False  # weights come from a safetensors file
    checks_plan: bool = False  # its memory on the card is compared with `llmbatch plan`
    runs: int = 1  # on other rows and seeds
    peers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        """Those that a rate counts: the generated ones, or else the given ones. With stop
        tokens it is about what to expect."""
        return self.rows * (self.mean_answer or self.generated or self.given)

    @property
    def positions(self) -> int:
        """For its longest row. A peer may have to generate a token in order to score."""
        given = self.prefix + (self.ragged[1] if self.ragged else self.given)
        return max(given + max(self.generated, 1), LEAST_POSITIONS)

    @property
    def cache_bytes(self) -> int:
        """The cap, or 0. After t steps, exp(-t / mean) of the rows are left with given + t tokens
        each, which is the most at t = mean - given."""
        if not self.cache_share:
            return 0
        peak = self.rows * self.mean_answer * math.exp(min(self.given / self.mean_answer, 1) - 1)
        tokens = max(self.cache_share * peak, 2 * self.positions)
        return int(tokens) * self.shape.layers * self.shape.layer_cache_bytes

    @property
    def setup(self) -> Setup:
        return Setup(self.shape, self.fp8, self.fp8_cache, self.cache_bytes)

    @property
    def rows_a_pass(self) -> int:
        return min(self.rows, max(1, PASS_TOKENS // self.given))

    def with_shape(self, **changes: Any) -> "Workload":
        return replace(self, shape=replace(self.shape, **changes))

    def fitted(self, card_bytes: int) -> "Workload":
        """A mixture of experts keeps only the layers that fit the card, with their cache. The
        halved one is small enough as it is, and must stay one model for one start of vLLM."""
        shape = self.shape
        if not shape.experts or shape == HALF_QWEN3_30B_A3B:
            return self
        cached = self.rows * (self.given + self.generated) if self.generated else PASS_TOKENS
        weights = shape.body_weights(shape.experts) // shape.layers
        layer_bytes = 2 * weights + cached * shape.layer_cache_bytes
        room = card_bytes - WORKING_BYTES - 2 * 2 * shape.vocab * shape.hidden
        return self.with_shape(layers=max(1, min(shape.layers, room // layer_bytes)))

    def shrunk(self) -> "Workload":
        """The same kind of work, small enough to try the benchmark on a CPU."""
        return replace(
            self,
            rows=4,
            given=16,
            generated=min(self.generated, 20),
            mean_answer=min(self.mean_answer, 8),
            shape=self.shape.shrunk(),
            ragged=self.ragged and (2, 30),
        )


def mixture(shape: Shape, rows: int, given: int, generated: int = 0) -> Workload:
    # The default share of the card would leave llmbatch none of WORKING_BYTES on 80 GB.
    options = ("--gpu-memory-utilization=0.97",)
    return Workload(rows, given, generated, shape, peers=("limit", "transformers"), options=options)


def answers(
    rows: int, mean: int, shape: Shape = LLAMA_3_8B, runs: int = 1, **more: Any
) -> Workload:
    """Of unknown length, under a high limit."""
    more |= {"mean_answer": mean, "runs": runs, "same_lengths": runs == 1}
    return Workload(rows, 128, 16384, shape, peers=VLLM, options=("--refill",), **more)


def by_setup(workloads: dict[str, Workload]) -> dict[Setup, dict[str, Workload]]:
    groups: dict[Setup, dict[str, Workload]] = {}
    for name, workload in workloads.items():
        groups.setdefault(workload.setup, {})[name] = workload
    return groups


VLLM = ("vllm",)
BOTH_VLLMS = ("vllm", "vllm-bare")  # the second gives no logprobs
ALL_PEERS = ("limit", "transformers", *BOTH_VLLMS)
TARGETS = ("k-1024", "mass", "draws", "kd-temperatures")
WORKLOADS = {
    "score-1024": Workload(
        256,
        1024,
        runs=3,
        peers=ALL_PEERS,
        variants=(*TARGETS, "query-ids", "fp8", "fp8-blocks", "float16"),
    ),
    "score-ragged": Workload(256, 1024, ragged=(50, 4000), peers=("limit",)),
    "score-8192": Workload(64, 8192, peers=("limit",)),
    "score-32768": Workload(4, 32768, peers=BOTH_VLLMS),
    "generate-128-128": Workload(
        1024,
        128,
        128,
        runs=3,
        peers=ALL_PEERS,
        variants=(*TARGETS, "top-p", "penalties", "eager", "fp8", "float16"),
    ),
    "generate-1024-512": Workload(256, 1024, 512, peers=("limit", "vllm"), variants=("eager",)),
    "few-rows": Workload(16, 128, 512, peers=VLLM, variants=("eager",)),
    "uneven-answers": answers(768, 400, runs=3, variants=("static",)),
    "uneven-answers-32b": answers(320, 400, QWEN3_32B),
    "short-cache": answers(320, 2000, cache_share=1 / 3, variants=("fp8-cache",)),
    "short-fp8-cache": answers(320, 2000, cache_share=1 / 3, fp8_cache=True),
    "fp8-score": Workload(256, 1024, fp8=True, peers=VLLM),
    "fp8-generate": Workload(1024, 128, 128, fp8=True, peers=VLLM),
    "fp8-few-rows": Workload(16, 128, 512, fp8=True, peers=VLLM),
    "experts-score": Workload(256, 1024, shape=HALF_QWEN3_30B_A3B, peers=VLLM),
    "experts-generate": Workload(1024, 128, 128, HALF_QWEN3_30B_A3B, peers=BOTH_VLLMS),
    "experts-few-rows": Workload(16, 128, 512, HALF_QWEN3_30B_A3B, peers=VLLM),
    "mixtral-score": mixture(MIXTRAL_8X7B, 192, 1024),
    "mixtral-generate": mixture(MIXTRAL_8X7B, 512, 128, 128),
    "qwen3-moe-score": mixture(QWEN3_30B_A3B, 512, 1024),
    "qwen3-moe-generate": mixture(QWEN3_30B_A3B, 512, 128, 128),
    "shared-prefix": Workload(512, 128, prefix=1024, variants=("unshared",)),
    "small-from-text": Workload(4096, 1024, shape=QWEN3_06B, text=True),
    "start-up": Workload(1, 16, stored=True),
}
