/* The arrays that each operation needs while it runs. An operation takes them from the workspace
 * with the same function that sized it. They start with whatever the last operation left. */
#ifndef LLMBATCH_CUDA_PLAN_SCRATCH_H
#define LLMBATCH_CUDA_PLAN_SCRATCH_H

#include "llmbatch/backend/arena.h"
#include "llmbatch/backend/backend.h"

#define ACTIVATION_BYTES ((int64_t)2)

enum {
    VECTOR_VALUES = 8, /* activations in one 16-byte access */
    FP8_VECTOR_VALUES = 16,
    TILE_ROWS = 128, /* of the input, at most, in a tile of our own GEMMs */
    HISTOGRAM_BITS = 11,
    HISTOGRAM_BINS = 1 << HISTOGRAM_BITS,
    RUN_LOGITS = 128, /* a stored draw reads only the run that its point falls in */
    /* The first pass over a row keeps the maxima of so many groups of its logits. With few targets,
     * it takes a row in pieces, a block each. */
    LOGIT_GROUPS = 4096,
    MAX_ROW_PIECES = 8,
    MAX_PIECE_BLOCKS = 256,
};

/* Split-KV decoding: [splits, query_heads, head_size + 2], a partial output with the maximum and
 * the sum of its softmax. */
float *take_split_partials(Arena *arena, const Blueprint *blueprint, const AttentionShape *shape);

/* The only sizes that Gated DeltaNet has kernels for. */
enum { DELTA_HEAD_SIZE = 128, DELTA_CONV_TAPS = 4 };

typedef struct {
    void *queries_and_keys; /* [tokens, 2 * key_heads, DELTA_HEAD_SIZE] activations */
    void *mixers;           /* [tokens, value_heads, 2, BLOCK_TOKENS] activations */
    float *log_decays;      /* [value_heads, max_tokens] */
} DeltaScratch;

DeltaScratch take_delta_scratch(Arena *arena, const Blueprint *blueprint,
                                const DeltaNetShape *shape);

/* A shard's part of a token's sums, for a norm across heads. */
typedef struct {
    float of_queries, of_keys;
} QkSquares;

QkSquares *take_qk_squares(Arena *arena, const Blueprint *blueprint, const AttentionShape *shape);

/* [tokens, 2 * width] activations, for an MLP whose gate is not fused into its GEMM. */
void *take_gate_and_up(Arena *arena, const Blueprint *blueprint, const MlpShape *shape);

/* A GEMM's input as FP8, and what to multiply each row by. */
typedef struct {
    char *values;
    float *scales;
} Fp8Input;

Fp8Input take_fp8_input(Arena *arena, int64_t rows, int64_t columns);

/* Up to TILE_ROWS rows of a grouped GEMM's input that meet the same weights. */
typedef struct {
    int32_t first, count;
    int32_t first_weight_row;
} RowTile;

/* However the rows fall into the groups, each of which may end in a partial tile. */
PORTABLE int64_t most_row_tiles(int64_t rows, int64_t groups, int64_t tile_rows) {
    return (rows + MIN(groups, rows) * (tile_rows - 1)) / tile_rows;
}

/* One of a token's experts. `rank` is the token's place among those that chose it. */
typedef struct {
    int32_t expert, rank;
    float routing_weight;
} Choice;

/* A pair is a token with one of its experts. Pairs are sorted by expert. */
typedef struct {
    float *router_logits; /* [tokens, expert_count rounded up to VECTOR_VALUES] */
    float *router_ranks;  /* the same, for a sigmoid router: what it chooses by */
    Choice *choices;      /* [tokens, experts_per_token] */
    int32_t *first_pairs; /* of each expert */
    RowTile *gate_up_tiles, *down_tiles;
    int32_t *tile_count, *pair_count;
    void *pair_rows;  /* [pairs, hidden_size] activations: their inputs, and then their outputs */
    void *pair_gated; /* [pairs, width] activations */
    /* For a shared expert, and empty without one. */
    void *shared_gated;    /* [tokens, shared_width] activations */
    void *shared_outputs;  /* [tokens, hidden_size] activations */
    float *shared_weights; /* [tokens] */
} MoeScratch;

MoeScratch take_moe_scratch(Arena *arena, const Blueprint *blueprint, const MoeShape *shape);

/* What one shard knows of a target. Its best top_count logits follow it, as 64-bit keys. */
typedef struct {
    uint64_t draw;             /* the key of its best score; 0 if the filters left it nothing */
    float token_logit;         /* of that draw, or of the given token if it is this shard's */
    float maximum;             /* NaN if a logit is not finite */
    float mass, moment;        /* sums of e^d and d e^d, where d = logit - maximum */
    float tail_top, tail_mass; /* the best logit past the keys, and the mass relative to it */
} ShardStatistics;

/* A sampling filter's search for its threshold, among logits as ordered integers. */
typedef struct {
    uint64_t wanted; /* the count or mass still to be found under `prefix` */
    uint32_t prefix;
    uint32_t floor; /* of the filters that are done */
} FilterSearch;

/* Each array has a row for each target of a chunk. */
typedef struct {
    void *sources;            /* [chunk, hidden_size] activations */
    float *logits;            /* [chunk, vocab_stride]; of every shard, if top_count is 0 */
    char *all_statistics;     /* [shards, chunk] */
    int64_t statistics_bytes; /* of a ShardStatistics with its keys */
    float *maxima;
    FilterSearch *searches;
    uint64_t *histograms; /* [chunk, HISTOGRAM_BINS] */
    /* For the stored draws and the normalisers, and empty without them. */
    uint64_t *weight_totals; /* [chunk, weight_totals_per_target()] */
    uint64_t *run_totals;    /* [chunk, runs of a shard] */
    uint64_t *draws;         /* [chunk, draw_count] keys */
    /* What steering replaced: the logit of each of the step's edits, and of a target's last token.
     */
    float *unedited, *unedited_last;
    uint64_t *steered_draws;
    float *piece_maxima;   /* [chunk, pieces, LOGIT_GROUPS] */
    uint64_t *piece_draws; /* [chunk, pieces] */
    uint64_t *query_bits;  /* [chunk, query_count] logits */
} SelectScratch;

/* The targets whose logits exist at one time. */
int32_t select_chunk_targets(const Blueprint *blueprint);

/* A target's sums of weights: one for each temperature, then for the draws one for each shard. */
int32_t weight_totals_per_target(const Blueprint *blueprint);

SelectScratch take_select_scratch(Arena *arena, const Blueprint *blueprint);

#endif
