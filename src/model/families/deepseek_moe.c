#include "deepseek_moe.h"

#include "usual_keys.h"

enum { MAX_SHARED_EXPERTS = 256 };

static int32_t count_of(const Description *model, const char *key, int32_t least) {
    return config_count(model->reader, model->settings, key, least, REQUIRED);
}

static void check_groups(const Description *model, const MoeShape *shape) {
    const SigmoidRouter *router = &shape->sigmoid;
    int32_t group_size = shape->expert_count / router->group_count;
    if (router->group_count > MAX_EXPERT_GROUPS || group_size < 2 ||
        shape->expert_count % router->group_count != 0) {
        CONFIG_REFUSE(model->reader,
                      "'n_group' must divide the %d experts into at most %d equal groups of two "
                      "or more",
                      shape->expert_count, MAX_EXPERT_GROUPS);
    } else if (router->groups_per_token > router->group_count ||
               router->groups_per_token * group_size < shape->experts_per_token) {
        CONFIG_REFUSE(model->reader, "a token cannot take %d experts from %d of %d groups of %d",
                      shape->experts_per_token, router->groups_per_token, router->group_count,
                      group_size);
    }
}

static void read_sigmoid_router(const Description *model, Sublayer *moe) {
    SigmoidRouter *router = &moe->shape.moe.sigmoid;
    router->group_count = count_of(model, "n_group", 1);
    router->groups_per_token = count_of(model, "topk_group", 1);
    router->scale =
        (float)config_positive(model->reader, model->settings, "routed_scaling_factor", REQUIRED);
    check_groups(model, &moe->shape.moe);
    sublayer_enable(moe, MOE_CORRECTION_BIAS);
}

/* They are stored as one that is so many times as wide. */
static void read_shared_experts(const Description *model, Sublayer *moe) {
    int32_t count = config_count(model->reader, model->settings, "n_shared_experts", 0, 0);
    if (count > MAX_SHARED_EXPERTS) {
        CONFIG_REFUSE(model->reader, "%d shared experts are too many", count);
    }
    if (count > 0 && !model->reader->failed) {
        moe_add_ungated_shared_expert(moe, count * moe->shape.moe.expert.width);
    }
}

Sublayer read_deepseek_moe(const Description *model) {
    Sublayer moe = read_moe(model);
    read_sigmoid_router(model, &moe);
    read_shared_experts(model, &moe);
    return moe;
}

int32_t read_dense_layer_count(const Description *model) {
    return count_of(model, "first_k_dense_replace", 0);
}

void read_mtp_layers(const Description *model) {
    model->config->mtp_layer_count =
        config_count(model->reader, model->settings, "num_nextn_predict_layers", 0,
                     count_of(model, "num_mtp_layers", 0));
}
