/* Pipeline stages: a model's list of sublayers, cut into runs. Only the residual stream crosses a
 * cut, in float32, so cuts change no bit. Pure arithmetic. */
#ifndef LLMBATCH_MODEL_STAGE_H
#define LLMBATCH_MODEL_STAGE_H

#include "llmbatch/model/config.h"

/* The sublayers from `first` up to `end`. */
typedef struct {
    size_t first, end;
} Stage;

static inline Stage stage_of_whole_model(const ModelConfig *config) {
    return (Stage){0, config->sublayers.count};
}

static inline bool stage_has_head(const ModelConfig *config, Stage stage) {
    return stage.end == config->sublayers.count;
}

/* Each stage has at least one sublayer beside the embedding and the output head. */
int32_t model_most_stages(const ModelConfig *config);

/* `count` stages of about equal FLOPs, the output head's included. The caller frees them. */
Stage *model_cut_into_stages(const ModelConfig *config, int32_t count);

/* The share of all FLOPs that the busiest of those has. */
double model_busiest_share(const ModelConfig *config, int32_t count);

#endif
