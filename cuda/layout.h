/* Where things lie in a GPU's working memory. Plain C, so that a build without CUDA can plan. */
#ifndef LLMBATCH_CUDA_LAYOUT_H
#define LLMBATCH_CUDA_LAYOUT_H

#include "llmbatch/backend/backend.h"

enum {
    DEVICE_ALIGNMENT = 256,
    VECTOR_VALUES = 8, /* activations in one 16-byte access */
    FP8_VECTOR_VALUES = 16,
    TILE_ROWS = 128, /* of the input, in a tile of our own products */
    /* A decoding row is cut into splits that run side by side. Its own length alone decides how
     * many, so the other rows cannot change its bits. */
    SPLIT_BLOCKS = 8,
    MAX_SPLITS = 16,
    HISTOGRAM_BITS = 11,
    HISTOGRAM_BINS = 1 << HISTOGRAM_BITS,
    RUN_LOGITS = 128, /* a stored draw reads only the run that its point falls in */
    /* Too small for the partial tiles of a split-K or stream-K product. */
    PRODUCT_WORKSPACE_BYTES = 256 * 1024,
};

typedef struct {
    int32_t token; /* or, below the step's decode_count, a slot */
    int32_t position;
    int32_t block;
} TokenPlace;

/* Prefill attention takes a span's (token, query head of one group) pairs as rows of a matrix, so
 * that a group reads its keys once. A tile is prefill_tile_rows() of them. */
typedef struct {
    StepSpan span;
    int32_t first_row;
} PrefillTile;

PORTABLE int32_t prefill_tile_rows(int32_t head_size) {
    return head_size <= 128 ? 128 : 64;
}

/* A row's splits are consecutive. Padding has a count of 0. */
typedef struct {
    int32_t token, position, first_block;
    int16_t index, count;
} DecodeSplit;

PORTABLE int32_t decode_split_count(int64_t length) {
    return (int32_t)MIN(divide_up(length, (int64_t)SPLIT_BLOCKS * BLOCK_TOKENS),
                        (int64_t)MAX_SPLITS);
}

/* Up to TILE_ROWS rows of a product's input that meet the same weights. */
typedef struct {
    int32_t first, count;
    int32_t first_weight_row;
} RowTile;

PORTABLE int64_t most_row_tiles(int64_t rows, int64_t groups) {
    return (rows + MIN(groups, rows) * (TILE_ROWS - 1)) / TILE_ROWS;
}

/* One of a token's experts. `rank` is the token's place among those that chose it. */
typedef struct {
    int32_t expert, rank;
    float share;
} Choice;

/* What one shard knows of a target. Its best top_count logits follow it, as 64-bit keys. */
typedef struct {
    uint64_t draw;             /* the key of its best score; 0 if the filters left it nothing */
    float token_logit;         /* of that draw, or of the given token if it is this shard's */
    float maximum;             /* NaN if a logit is not finite */
    float mass, moment;        /* sums of e^d and d e^d, where d = logit - maximum */
    float tail_top, tail_mass; /* the best logit past the keys, and the mass relative to it */
} ShardSummary;

/* A sampling filter's search for its threshold, among logits as ordered integers. */
typedef struct {
    uint64_t wanted; /* the count or mass still to be found under `prefix` */
    uint32_t prefix;
    uint32_t floor; /* of the filters that are done */
} FilterSearch;

typedef enum {
    AREA_STEP,
    AREA_SLOTS,
    AREA_RESULTS,    /* for each step in flight */
    AREA_WIDE,       /* gate and up before the activation, or a chunk of logits */
    AREA_NARROW,     /* a shard's addend to the residual, or a chunk of the targets' rows */
    AREA_SLICES,     /* every shard's addend to this shard's slice */
    AREA_SPLITS,     /* decode attention before its splits are merged */
    AREA_SUMMARIES,  /* [shards, chunk] */
    AREA_MAXIMA,     /* [chunk] */
    AREA_SEARCHES,   /* [chunk] */
    AREA_HISTOGRAMS, /* [chunk, HISTOGRAM_BINS] */
    /* For the stored draws and the normalisers, and empty without them. */
    AREA_WEIGHT_TOTALS, /* [chunk, weight_totals_per_target()] */
    AREA_RUN_TOTALS,    /* [chunk, runs of a shard] */
    AREA_DRAWS,         /* [chunk, draw_count] keys */
    AREA_PRODUCT,
    /* For a mixture of experts. A pair is a token with one of its experts. */
    AREA_ROUTER_LOGITS,
    AREA_CHOICES,
    AREA_EXPERT_COUNTS, /* each expert's pairs, each one's first pair, and the number of RowTiles */
    AREA_ROW_TILES,     /* for each of the two products */
    AREA_PAIR_ROWS,     /* [pairs, hidden_size], by expert: their inputs, and then their outputs */
    AREA_PAIR_GATED,    /* [pairs, expert_size] */
    AREA_FP8_INPUT,     /* a product's input as FP8, and its rows' scales */
    AREA_COUNT,
} Area;

typedef struct {
    int64_t offsets[AREA_COUNT + 1]; /* the last is the size of the whole */
    int32_t chunk_targets;           /* whose logits exist at one time */
    int64_t summary_bytes;           /* of a ShardSummary with its keys */
    /* One step's results: the summaries, then the other arrays of StepResults. */
    int64_t ids_offset, logprobs_offset, draw_ids_offset, draw_logprobs_offset, normalizers_offset;
    int64_t results_bytes;
} WorkingLayout;

WorkingLayout cuda_working_layout(const Geometry *geometry);

static inline int64_t area_bytes(const WorkingLayout *layout, Area area) {
    return layout->offsets[area + 1] - layout->offsets[area];
}

/* The values of an all-reduce of `count` that each shard adds up. */
static inline int64_t slice_values(int64_t count, int32_t shards) {
    return round_up(divide_up(count, shards), VECTOR_VALUES);
}

static inline int64_t logprobs_per_target(const Geometry *geometry) {
    return geometry->top_count ? geometry->top_count : geometry->vocab_size;
}

/* A target's sums of weights: one for each temperature, then for the draws one for each shard. */
static inline int32_t weight_totals_per_target(const Geometry *geometry) {
    return geometry->temperatures.count + (geometry->draw_count ? geometry->shards : 0);
}

#endif
