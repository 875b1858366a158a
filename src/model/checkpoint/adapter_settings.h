/* What an adapter's adapter_config.json says about merging it. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_ADAPTER_SETTINGS_H
#define LLMBATCH_MODEL_CHECKPOINT_ADAPTER_SETTINGS_H

#include "llmbatch/base/json.h"

typedef struct {
    json_t *source; /* owned */
    int32_t rank;
    double alpha;
    bool is_rank_stabilized; /* rsLoRA */
    bool keeps_head_tied;
} AdapterSettings;

/* Refuses by name all but plain LoRA. The caller releases `source`, also after a failure. */
MUST_CHECK bool adapter_settings_read(const char *directory, AdapterSettings *settings,
                                      Error *error);

/* The rank of the update to a module's parameter, and the factor on it. Both are named as in
 * Transformers: "model.layers.0.self_attn.q_proj" and "weight". */
float adapter_settings_scale(const AdapterSettings *settings, const char *module,
                             const char *parameter, int64_t *rank);

#endif
