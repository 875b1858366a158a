#include "layout.h"

#include "packed_step.h"

#define FLOAT_BYTES ((int64_t)sizeof(float))
#define ACTIVATION_BYTES ((int64_t)2)

/* Room for 1,024 targets of the usual vocabularies: fewer would slow the head's product. */
#define LOGIT_BUDGET (640 * MIB)
enum { CHUNK_UNIT = 128, MAX_CHUNK_TARGETS = 2048 };

static int64_t aligned(int64_t bytes) {
    return round_up(bytes, DEVICE_ALIGNMENT);
}

/* Only a report of the whole vocabulary gathers the shards' logits. */
static int64_t logit_row_bytes(const Geometry *geometry) {
    return FLOAT_BYTES * geometry->vocab_stride * (geometry->top_count ? 1 : geometry->shards);
}

static int32_t chunk_targets(const Geometry *geometry) {
    int64_t fitting = LOGIT_BUDGET / logit_row_bytes(geometry) / CHUNK_UNIT * CHUNK_UNIT;
    return (int32_t)MIN(MAX(fitting, CHUNK_UNIT), MIN(geometry->max_targets, MAX_CHUNK_TARGETS));
}

static int64_t pair_count(const Geometry *geometry) {
    return (int64_t)geometry->max_tokens * geometry->arithmetic.experts_per_token;
}

static int64_t fp8_input_bytes(const Geometry *geometry) {
    int64_t attended = (int64_t)geometry->query_heads * geometry->head_size;
    int64_t token_width = MAX(attended, MAX(geometry->hidden_size, geometry->mlp_size));
    int64_t pair_width = MAX(geometry->hidden_size, geometry->expert_size);
    return MAX(geometry->max_tokens * (token_width + FLOAT_BYTES),
               pair_count(geometry) * (pair_width + FLOAT_BYTES));
}

static void place_results(WorkingLayout *layout, const Geometry *geometry) {
    int64_t targets = geometry->max_targets;
    int64_t ids = targets * (int64_t)sizeof(int32_t);
    int64_t floats = targets * FLOAT_BYTES;
    layout->ids_offset = aligned(targets * (int64_t)sizeof(TargetSummary));
    layout->logprobs_offset = layout->ids_offset + aligned(ids * geometry->top_count);
    layout->draw_ids_offset =
        layout->logprobs_offset + aligned(floats * logprobs_per_target(geometry));
    layout->draw_logprobs_offset = layout->draw_ids_offset + aligned(ids * geometry->draw_count);
    layout->normalizers_offset =
        layout->draw_logprobs_offset + aligned(floats * geometry->draw_count);
    layout->results_bytes =
        layout->normalizers_offset + aligned(floats * geometry->temperatures.count);
}

WorkingLayout cuda_working_layout(const Geometry *geometry) {
    WorkingLayout layout = {.chunk_targets = chunk_targets(geometry)};
    int64_t chunk = layout.chunk_targets;
    int64_t tokens = geometry->max_tokens;
    int32_t shards = geometry->shards;

    layout.summary_bytes =
        (int64_t)sizeof(ShardSummary) + geometry->top_count * (int64_t)sizeof(uint64_t);
    place_results(&layout, geometry);

    int64_t addend_bytes =
        ACTIVATION_BYTES * shards * slice_values(tokens * geometry->hidden_size, shards);
    int64_t split_bytes = FLOAT_BYTES * geometry->query_heads * (geometry->head_size + 2);
    bool has_splits = decode_split_count(geometry->max_length) > 1;
    int64_t experts = geometry->arithmetic.expert_count;
    int64_t pairs = pair_count(geometry);
    int64_t runs = geometry->draw_count ? divide_up(geometry->vocab_stride, RUN_LOGITS) : 0;
    const int64_t sizes[AREA_COUNT] = {
        [AREA_STEP] = step_packed_capacity(geometry),
        [AREA_SLOTS] = ((int64_t)geometry->slots + 1) * (int64_t)sizeof(int32_t),
        [AREA_RESULTS] = STEPS_IN_FLIGHT * layout.results_bytes,
        [AREA_WIDE] = MAX(ACTIVATION_BYTES * tokens * 2 * geometry->mlp_size,
                          chunk * logit_row_bytes(geometry)),
        [AREA_NARROW] = MAX(addend_bytes, ACTIVATION_BYTES * chunk * geometry->hidden_size),
        [AREA_SLICES] = shards > 2 ? addend_bytes : 0,
        [AREA_SPLITS] = has_splits ? step_split_capacity(geometry) * split_bytes : 0,
        [AREA_SUMMARIES] = shards * chunk * layout.summary_bytes,
        [AREA_MAXIMA] = chunk * FLOAT_BYTES,
        [AREA_SEARCHES] = chunk * (int64_t)sizeof(FilterSearch),
        [AREA_HISTOGRAMS] = chunk * HISTOGRAM_BINS * (int64_t)sizeof(uint64_t),
        [AREA_WEIGHT_TOTALS] =
            chunk * weight_totals_per_target(geometry) * (int64_t)sizeof(uint64_t),
        [AREA_RUN_TOTALS] = chunk * runs * (int64_t)sizeof(uint64_t),
        [AREA_DRAWS] = chunk * geometry->draw_count * (int64_t)sizeof(uint64_t),
        [AREA_PRODUCT] = PRODUCT_WORKSPACE_BYTES,
        [AREA_ROUTER_LOGITS] = FLOAT_BYTES * tokens * round_up(experts, VECTOR_VALUES),
        [AREA_CHOICES] = pairs * (int64_t)sizeof(Choice),
        [AREA_EXPERT_COUNTS] = (2 * experts + 1) * (int64_t)sizeof(int32_t),
        [AREA_ROW_TILES] = 2 * most_row_tiles(pairs, experts) * (int64_t)sizeof(RowTile),
        [AREA_PAIR_ROWS] = ACTIVATION_BYTES * pairs * geometry->hidden_size,
        [AREA_PAIR_GATED] = ACTIVATION_BYTES * pairs * geometry->expert_size,
        [AREA_FP8_INPUT] = geometry->arithmetic.has_fp8_weights ? fp8_input_bytes(geometry) : 0,
    };
    for (int area = 0; area < AREA_COUNT; area++) {
        layout.offsets[area + 1] = layout.offsets[area] + aligned(sizes[area]);
    }
    return layout;
}

int64_t cuda_working_bytes(const Geometry *geometry) {
    return cuda_working_layout(geometry).offsets[AREA_COUNT];
}
