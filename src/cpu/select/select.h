/* What the parts of select() have in common. Shards exchange statistics of their logits, from which
 * all reach the same verdicts; they exchange logits only for a report of the whole vocabulary. */
#ifndef LLMBATCH_CPU_SELECT_SELECT_H
#define LLMBATCH_CPU_SELECT_SELECT_H

#include "../runtime/device.h"

enum {
    SELECT_CHUNK = 96, /* targets whose logits exist at once */
    LOGIT_RUN = 256,   /* logits that a pass takes at a time */
    DIGIT_BITS = 11,   /* of a threshold, found by one histogram */
    HISTOGRAM_BINS = 1 << DIGIT_BITS,
};

/* An integer that sorts as the float does. Both zeros get the same. */
static inline uint32_t order_of(float value) {
    uint32_t bits = float_to_bits(value + 0.0F);
    return bits >> 31 ? ~bits : bits | 0x80000000U;
}

static inline float order_value(uint32_t order) {
    return float_from_bits(order >> 31 ? order & 0x7fffffffU : ~order);
}

/* A token and its score. The greater of two has the greater score, or else the lower id. */
typedef uint64_t Ranked;
enum { NO_RANKED = 0 }; /* below all */

static inline Ranked ranked(float score, int32_t id) {
    return (uint64_t)order_of(score) << 32 | ~(uint32_t)id;
}

static inline float ranked_score(Ranked token) {
    return order_value((uint32_t)(token >> 32));
}

static inline int32_t ranked_id(Ranked token) {
    return (int32_t) ~(uint32_t)token;
}

/* What a shard tells the others of one target's logits. */
typedef struct {
    bool finite; /* else the rest is unset */
    LogitMass whole;
    LogitMass rest; /* outside `best` */
    float given_logit;
    Ranked best[]; /* descending; NO_RANKED where the shard has no more */
} ShardStatistics;

/* A shard's best token in a draw. */
typedef struct {
    Ranked winner;
    float logit;
} Draw;

/* What all shards know of a target. */
typedef struct {
    bool sampled; /* to be drawn, at a temperature above 0, from finite logits */
    LogitMass mass;
    int32_t token;
    float logit;   /* the token's */
    float floor;   /* the least logit that the filters keep */
    float ceiling; /* the greatest that a draw sees, which is after any edits */
    /* The search for a filter's threshold. */
    uint32_t prefix; /* of the threshold's order_of() */
    uint64_t wanted; /* the weight that is still to be found among logits with the prefix */
} Verdict;

/* `all_statistics`, `draws` and `all_logits` gather the shards' `own_statistics`, `own_draws` and
 * `logits`. */
struct SelectMemory {
    int64_t logit_stride, statistics_bytes;
    int32_t best_count;
    float *logits, *all_logits;
    char *own_statistics, *all_statistics;
    Draw *own_draws, *draws;
    Verdict *verdicts;
    uint64_t *histograms;
    int32_t *cursors;        /* [targets, shards], for merging the shards' best */
    uint64_t *weight_totals; /* [targets, weight_total_count()] */
    uint64_t *run_totals;    /* [targets, run_count]: this shard's weights, by LOGIT_RUN */
    int64_t run_count;
    Ranked *stored_draws; /* [targets, draw_count], with their logits as scores */
    /* What steering replaced: the logit of each of the step's edits, and of a target's last token.
     */
    float *unedited, *unedited_last;
    uint64_t *query_bits; /* [targets, query_count] logits */
};

/* The targets whose logits exist at the moment. A row is one of them. */
typedef struct {
    const Device *device;
    const SelectMemory *memory;
    const Step *step;
    const StepTarget *targets;
    int64_t first_target, count;
} Chunk;

static inline float *chunk_logits(const Chunk *chunk, int64_t row) {
    return chunk->memory->logits + row * chunk->memory->logit_stride;
}

static inline ShardStatistics *own_statistics(const Chunk *chunk, int64_t row) {
    return (void *)(chunk->memory->own_statistics + row * chunk->memory->statistics_bytes);
}

/* The total at each of the temperatures, and then each shard's at temperature 1. */
static inline int64_t weight_total_count(const Blueprint *blueprint) {
    return blueprint->report.temperatures.count + blueprint->shards;
}

static inline uint64_t *weight_totals(const Chunk *chunk, int64_t row) {
    return chunk->memory->weight_totals + row * weight_total_count(&chunk->device->blueprint);
}

/* Fills the rows' own statistics. It applies the soft cap to their logits in place. */
void cpu_measure_statistics(Chunk *chunk);

/* Collective. The first edits the steered rows' logits in place, and sets their verdicts by the
 * edited ones. The second restores the logits, and that of each such verdict's token. */
void cpu_edit_logits(Chunk *chunk);
void cpu_restore_logits(Chunk *chunk);

/* Collective. Sets the floor of the sampled rows' verdicts. */
void cpu_filter(const Chunk *chunk);

/* Collective. Sets the sampled rows' token and its logit. */
void cpu_sample(Chunk *chunk);

/* The first is collective, and exchanges `own_draws`; the second then gives a row's best. */
void cpu_gather_draws(const Chunk *chunk);
Draw cpu_best_draw(const Chunk *chunk, int64_t row);

/* Collective. Fills `query_bits`. */
void cpu_gather_queries(const Chunk *chunk);

/* Collective. From the verdicts' maxima, the rows' weight totals and stored draws. */
void cpu_weigh(Chunk *chunk);

#endif
