"""What the benchmark runs: models' shapes, and the work given to them."""

from dataclasses import dataclass, replace
from typing import Any

TOP_COUNT = 64
# Tokens in one forward pass of the limit and the peers.
PASS_TOKENS = 8192


@dataclass(frozen=True)
class Shape:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    rope_theta: float = 5e5

    def config(self) -> dict[str, Any]:
        """Its config.json."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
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
            "tie_word_embeddings": False,
            "eos_token_id": None,
        }

    def layer_matrices(self) -> list[tuple[int, int]]:
        """Rows and columns of a layer's q, k and v; its output; its gate and up; its down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            (self.hidden, self.heads * self.head_size),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]


LLAMA_3_8B = Shape(4096, 14336, layers=32, heads=32, kv_heads=8, head_size=128, vocab=128256)
TINY = Shape(64, 128, layers=2, heads=4, kv_heads=2, head_size=16, vocab=512)


@dataclass(frozen=True)
class Workload:
    rows: int
    given: int  # tokens a row
    generated: int = 0  # tokens a row, all rows in one batch; 0 scores the given ones
    shape: Shape = LLAMA_3_8B

    @property
    def tokens(self) -> int:
        """Those that a rate counts: the generated ones, or else the given ones."""
        return self.rows * (self.generated or self.given)

    @property
    def rows_a_pass(self) -> int:
        return min(self.rows, max(1, PASS_TOKENS // self.given))

    def shrunk(self) -> "Workload":
        """The same kind of work, small enough to try the benchmark on a CPU."""
        return replace(self, rows=4, given=16, generated=min(self.generated, 4), shape=TINY)


WORKLOADS = {
    "score-1024": Workload(rows=512, given=1024),
    "generate-128-128": Workload(rows=1024, given=128, generated=128),
    "score-8192": Workload(rows=64, given=8192),
    "generate-1024-512": Workload(rows=256, given=1024, generated=512),
}
DEFAULT_WORKLOADS = ["score-1024", "generate-128-128"]
