/* The cuts come from dynamic programming. It minimises the sum of the stages' FLOPs to the fourth
 * power, which holds down the greatest, and also evens out the others' memory. */
#include "llmbatch/model/stage.h"

#include <math.h>

#include "llmbatch/model/cost.h"
#include "sublayers/sublayer.h"

/* Two branches share more than the residual. */
static bool can_cut_before(const ModelConfig *config, size_t index) {
    const Sublayer *next = &config->sublayers.items[index];
    return index >= 2 && index + 2 <= config->sublayers.count &&
           !(next->is_branch && next[-1].is_branch);
}

int32_t model_most_stages(const ModelConfig *config) {
    int32_t count = 1;
    for (size_t i = 0; i < config->sublayers.count; i++) {
        count += can_cut_before(config, i);
    }
    return count;
}

/* For each index up to the count of sublayers, the FLOPs of those before it. */
static double *running_flops(const ModelConfig *config) {
    double *sums = NEW_ARRAY(double, config->sublayers.count + 1);
    for (size_t i = 0; i < config->sublayers.count; i++) {
        sums[i + 1] = sums[i] + model_sublayer_flops(config, i);
    }
    return sums;
}

/* The best way to cut the sublayers before some index into some number of stages. */
typedef struct {
    double penalty;
    size_t last_cut;
} Cutting;

static Cutting add_stage(const ModelConfig *config, const double *sums, const Cutting *fewer,
                         size_t end) {
    Cutting best = {.penalty = INFINITY};
    for (size_t cut = 0; cut < end; cut++) {
        double square = (sums[end] - sums[cut]) * (sums[end] - sums[cut]);
        double penalty = fewer[cut].penalty + square * square;
        if (penalty < best.penalty && (cut == 0 || can_cut_before(config, cut))) {
            best = (Cutting){penalty, cut};
        }
    }
    return best;
}

Stage *model_cut_into_stages(const ModelConfig *config, int32_t count) {
    REQUIRE(count >= 1 && count <= model_most_stages(config));
    const size_t ends = config->sublayers.count + 1;
    double *sums = running_flops(config);
    Cutting *table = NEW_ARRAY(Cutting, ((size_t)count + 1) * ends); /* [stages, end] */
    for (size_t end = 1; end < ends; end++) {
        table[end].penalty = INFINITY;
    }
    for (size_t stages = 1; stages <= (size_t)count; stages++) {
        for (size_t end = 0; end < ends; end++) {
            table[stages * ends + end] = add_stage(config, sums, table + (stages - 1) * ends, end);
        }
    }
    Stage *stages = NEW_ARRAY(Stage, count);
    size_t end = config->sublayers.count;
    for (size_t left = (size_t)count; left > 0; left--) {
        stages[left - 1] = (Stage){table[left * ends + end].last_cut, end};
        end = stages[left - 1].first;
    }
    free(table);
    free(sums);
    return stages;
}

double model_busiest_share(const ModelConfig *config, int32_t count) {
    if (count == 1) {
        return 1;
    }
    Stage *stages = model_cut_into_stages(config, count);
    double *sums = running_flops(config);
    double most = 0;
    for (int32_t i = 0; i < count; i++) {
        most = fmax(most, sums[stages[i].end] - sums[stages[i].first]);
    }
    double share = most / sums[config->sublayers.count];
    free(sums);
    free(stages);
    return share;
}
