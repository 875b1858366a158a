"""What the benchmark runs: models' shapes, and the work given to them."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

TOP_COUNT = 64
# Tokens in one forward pass of the limit and the peers.
PASS_TOKENS = 8192
# Of a card's memory, for all but weights and cache. It is enough for llmbatch and for the peers.
WORKING_BYTES = 8 * 2**30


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

    def config(self) -> dict[str, Any]:
        """Its config.json."""
        config: dict[str, Any] = {
            "model_type": self.family,
            "dtype": "bfloat16",
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "rope_theta": self.rope_theta,
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": self.tied,
            "eos_token_id": None,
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

    def layer_matrices(self) -> list[tuple[int, int]]:
        """Rows and columns of a layer's q, k and v; its output; its gate and up; its down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            (self.hidden, self.heads * self.head_size),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]

    def layer_weights(self, experts: int) -> int:
        """How many a layer has, counting its router and that many of its experts."""
        qkv, output, gate_up, down = (rows * columns for rows, columns in self.layer_matrices())
        return qkv + output + self.experts * self.hidden + max(experts, 1) * (gate_up + down)

    @property
    def layer_cache_bytes(self) -> int:
        """For each token."""
        return 2 * 2 * self.kv_heads * self.head_size


LLAMA_3_8B = Shape(4096, 14336, layers=32, heads=32, kv_heads=8, head_size=128, vocab=128256)
QWEN3_06B = Shape(1024, 3072, 28, 16, 8, 128, 151936, 1e6, family="qwen3", tied=True)
MIXTRAL_8X7B = Shape(
    4096, 14336, 32, 32, 8, 128, 32000, 1e6, "mixtral", experts=8, active_experts=2
)
QWEN3_30B_A3B = Shape(
    2048, 768, 48, 32, 4, 128, 151936, 1e6, "qwen3_moe", experts=128, active_experts=8
)
TINY = Shape(64, 128, layers=2, heads=4, kv_heads=2, head_size=16, vocab=1024)


class Variant(NamedTuple):
    """A further run of llmbatch on a workload."""

    options: str = ""
    fp8_block: int = 0


VARIANTS = {
    "k-1024": Variant("--logprobs=1024"),
    "top-p": Variant("--top-p=0.9"),
    "eager": Variant("--enforce-eager"),
    "static": Variant("--refill=false --max-num-seqs=1024"),
    "unshared": Variant("--no-prefix-sharing"),
    "mass": Variant("--mass=0.99"),
    "draws": Variant("--draws=50"),
    "kd-temperatures": Variant("--kd-temperatures=2,4"),
    "fp8": Variant("--quantization=fp8"),
    "fp8-blocks": Variant(fp8_block=128),
}


@dataclass(frozen=True)
class Workload:
    rows: int
    given: int  # tokens a row
    generated: int = 0  # tokens a row, all rows in one batch; 0 scores the given ones
    shape: Shape = LLAMA_3_8B
    ragged: tuple[int, int] | None = None  # rows' lengths, uniform, in place of `given`
    shortest_answer: int = 0  # answers' lengths are then log-uniform, up to `generated`
    prefix: int = 0  # tokens that all rows start with, and that are not scored
    text: bool = False  # rows are text, of about `given` tokens
    stored: bool = False  # weights come from a safetensors file
    peers: tuple[str, ...] = ()
    options: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()

    @property
    def tokens(self) -> int:
        """Those that a rate counts: the generated ones, or else the given ones."""
        return self.rows * (self.generated or self.given)

    @property
    def rows_a_pass(self) -> int:
        return min(self.rows, max(1, PASS_TOKENS // self.given))

    def with_shape(self, **changes: Any) -> "Workload":
        return replace(self, shape=replace(self.shape, **changes))

    def fitted(self, card_bytes: int) -> "Workload":
        """A mixture of experts keeps only the layers that fit the card, with their cache."""
        shape = self.shape
        if not shape.experts:
            return self
        cached = self.rows * (self.given + self.generated) if self.generated else PASS_TOKENS
        layer_bytes = 2 * shape.layer_weights(shape.experts) + cached * shape.layer_cache_bytes
        room = card_bytes - WORKING_BYTES - 2 * 2 * shape.vocab * shape.hidden
        return self.with_shape(layers=max(1, min(shape.layers, room // layer_bytes)))

    def shrunk(self) -> "Workload":
        """The same kind of work, small enough to try the benchmark on a CPU."""
        shape = replace(TINY, family=self.shape.family, experts=4, active_experts=2)
        return replace(
            self,
            rows=4,
            given=16,
            generated=min(self.generated, 20),
            shape=shape if self.shape.experts else TINY,
            ragged=self.ragged and (2, 30),
        )


def mixture(shape: Shape, rows: int, given: int, generated: int = 0) -> Workload:
    # The default share of the card would leave llmbatch none of WORKING_BYTES on 80 GB.
    options = ("--gpu-memory-utilization=0.97",)
    return Workload(rows, given, generated, shape, peers=("limit", "transformers"), options=options)


ALL_PEERS = ("limit", "compiled", "transformers")
TARGETS = ("k-1024", "mass", "draws", "kd-temperatures")
WORKLOADS = {
    "score-1024": Workload(512, 1024, peers=ALL_PEERS, variants=(*TARGETS, "fp8", "fp8-blocks")),
    "score-ragged": Workload(256, 1024, ragged=(50, 4000), peers=("limit",)),
    "score-8192": Workload(64, 8192, peers=("limit", "compiled")),
    "generate-128-128": Workload(
        1024, 128, 128, peers=ALL_PEERS, variants=(*TARGETS, "top-p", "eager", "fp8")
    ),
    "generate-1024-512": Workload(256, 1024, 512, peers=("limit", "compiled"), variants=("eager",)),
    "mixtral-score": mixture(MIXTRAL_8X7B, 192, 1024),
    "mixtral-generate": mixture(MIXTRAL_8X7B, 512, 128, 128),
    "qwen3-moe-score": mixture(QWEN3_30B_A3B, 512, 1024),
    "qwen3-moe-generate": mixture(QWEN3_30B_A3B, 512, 128, 128),
    "uneven-answers": Workload(
        8000,
        128,
        2048,
        shortest_answer=16,
        options=("--refill", "--max-num-seqs=352"),  # what the cache of an 80 GB card holds
        variants=("static",),
    ),
    "shared-prefix": Workload(512, 128, prefix=1024, variants=("unshared",)),
    "small-from-text": Workload(4096, 1024, shape=QWEN3_06B, text=True),
    "start-up": Workload(1, 16, stored=True),
}
