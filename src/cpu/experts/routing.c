#include "routing.h"

#include <string.h>

/* Things to choose among by value + bias. Only the groups whose bit is set take part. */
typedef struct {
    const float *values;
    const float *bias; /* or NULL */
    int32_t count, group_size;
    uint32_t groups;
} Ranking;

static Ranking rank_all(const float *values, const float *bias, int32_t count) {
    return (Ranking){
        .values = values, .bias = bias, .count = count, .group_size = count, .groups = 1};
}

static float rank_of(const Ranking *ranking, int32_t index) {
    return ranking->values[index] + (ranking->bias ? ranking->bias[index] : 0);
}

static int32_t best_unchosen(const Ranking *ranking, const bool *chosen) {
    int32_t best = -1;
    for (int32_t first = 0; first < ranking->count; first += ranking->group_size) {
        bool takes_part = ranking->groups >> (first / ranking->group_size) & 1;
        for (int32_t i = first; takes_part && i < first + ranking->group_size; i++) {
            if (!chosen[i] && (best < 0 || rank_of(ranking, i) > rank_of(ranking, best))) {
                best = i;
            }
        }
    }
    return best;
}

/* Marks the `wanted` best and no others. Returns the very best. */
static int32_t choose(const Ranking *ranking, int32_t wanted, bool *chosen) {
    memset(chosen, 0, (size_t)ranking->count * sizeof *chosen);
    int32_t best = best_unchosen(ranking, chosen);
    chosen[best] = true;
    for (int32_t i = 1; i < wanted; i++) {
        chosen[best_unchosen(ranking, chosen)] = true;
    }
    return best;
}

static void route_by_softmax(const MoeShape *shape, float *weights, bool *chosen) {
    Ranking ranking = rank_all(weights, NULL, shape->expert_count);
    float greatest = weights[choose(&ranking, shape->experts_per_token, chosen)];
    float sum = 0;
    for (int32_t expert = 0; expert < shape->expert_count; expert++) {
        weights[expert] = expf(weights[expert] - greatest);
        sum += chosen[expert] || !shape->renormalises ? weights[expert] : 0;
    }
    for (int32_t expert = 0; expert < shape->expert_count; expert++) {
        weights[expert] /= sum;
    }
}

static float sum_of_best_two(const Ranking *ranking, int32_t group) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int32_t i = 0; i < ranking->group_size; i++) {
        float rank = rank_of(ranking, group * ranking->group_size + i);
        second = fmaxf(second, fminf(best, rank));
        best = fmaxf(best, rank);
    }
    return best + second;
}

static void keep_best_groups(const SigmoidRouter *router, Ranking *experts) {
    experts->group_size = experts->count / router->group_count;
    float sums[MAX_EXPERT_GROUPS] = {0};
    for (int32_t group = 0; group < router->group_count; group++) {
        sums[group] = sum_of_best_two(experts, group);
    }
    bool kept[MAX_EXPERT_GROUPS];
    Ranking groups = rank_all(sums, NULL, router->group_count);
    (void)choose(&groups, router->groups_per_token, kept);
    experts->groups = 0;
    for (int32_t group = 0; group < router->group_count; group++) {
        experts->groups |= (uint32_t)kept[group] << group;
    }
}

static void route_by_sigmoid(const Moe *moe, float *weights, bool *chosen) {
    const MoeShape *shape = &moe->shape;
    for (int32_t expert = 0; expert < shape->expert_count; expert++) {
        weights[expert] = router_sigmoid(weights[expert]);
    }
    Ranking ranking = rank_all(weights, moe->correction_bias, shape->expert_count);
    if (shape->sigmoid.groups_per_token < shape->sigmoid.group_count) {
        keep_best_groups(&shape->sigmoid, &ranking);
    }
    (void)choose(&ranking, shape->experts_per_token, chosen);
    float sum = 0;
    for (int32_t expert = 0; expert < shape->expert_count; expert++) {
        sum += chosen[expert] ? weights[expert] : 0;
    }
    float divisor = shape->renormalises ? sum + 1e-20F : 1;
    for (int32_t expert = 0; expert < shape->expert_count; expert++) {
        weights[expert] = weights[expert] / divisor * shape->sigmoid.scale;
    }
}

void cpu_route_token(const Moe *moe, float *weights, bool *chosen) {
    if (moe_has_sigmoid_router(&moe->shape)) {
        route_by_sigmoid(moe, weights, chosen);
    } else {
        route_by_softmax(&moe->shape, weights, chosen);
    }
    for (int32_t expert = 0; moe->expert_scales && expert < moe->shape.expert_count; expert++) {
        weights[expert] *= moe->expert_scales[expert];
    }
}
