"""What the benchmark runs: models' shapes, and the work given to them."""

from dataclasses import dataclass, field, replace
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
    family: str = "llama"
    tied: bool = False

    def config(self) -> dict[str, Any]:
        """Its config.json."""
        return {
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

    def layer_matrices(self) -> list[tuple[int, int]]:
        """Rows and columns of a layer's q, k and v; its output; its gate and up; its down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_size, self.hidden),
            (self.hidden, self.heads * self.head_size),
            (2 * self.mlp, self.hidden),
            (self.hidden, self.mlp),
        ]


LLAMA_3_8B = Shape(4096, 14336, layers=32, heads=32, kv_heads=8, head_size=128, vocab=128256)
QWEN3_06B = Shape(1024, 3072, 28, 16, 8, 128, 151936, 1e6, family="qwen3", tied=True)
TINY = Shape(64, 128, layers=2, heads=4, kv_heads=2, head_size=16, vocab=1024)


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
    variants: dict[str, str] = field(default_factory=dict)  # further runs, with more options

    @property
    def tokens(self) -> int:
        """Those that a rate counts: the generated ones, or else the given ones."""
        return self.rows * (self.generated or self.given)

    @property
    def rows_a_pass(self) -> int:
        return min(self.rows, max(1, PASS_TOKENS // self.given))

    def shrunk(self) -> "Workload":
        """The same kind of work, small enough to try the benchmark on a CPU."""
        return replace(
            self,
            rows=4,
            given=16,
            generated=min(self.generated, 20),
            shape=TINY,
            ragged=self.ragged and (2, 30),
        )


ALL_PEERS = ("limit", "compiled", "transformers")
WIDE, EAGER = {"K=1,024": "--logprobs=1024"}, {"eager": "--enforce-eager"}
MASS = {"mass 0.99": "--mass=0.99"}
WORKLOADS = {
    "score-1024": Workload(512, 1024, peers=ALL_PEERS, variants=WIDE | MASS),
    "score-ragged": Workload(256, 1024, ragged=(50, 4000), peers=("limit",)),
    "score-8192": Workload(64, 8192, peers=("limit", "compiled")),
    "generate-128-128": Workload(
        1024, 128, 128, peers=ALL_PEERS, variants=WIDE | {"top-p 0.9": "--top-p=0.9"} | EAGER
    ),
    "generate-1024-512": Workload(256, 1024, 512, peers=("limit", "compiled"), variants=EAGER),
    "uneven-answers": Workload(
        8000,
        128,
        2048,
        shortest_answer=16,
        options=("--refill", "--max-num-seqs=512"),
        variants={"static, 1,024 rows": "--refill=false --max-num-seqs=1024"},
    ),
    "shared-prefix": Workload(512, 128, prefix=1024, variants={"unshared": "--no-prefix-sharing"}),
    "small-from-text": Workload(4096, 1024, shape=QWEN3_06B, text=True),
    "start-up": Workload(1, 16, stored=True),
}
