/* The frequencies of rotary position embedding (RoPE), from either spelling: rope_theta with
 * rope_scaling, or rope_parameters. */
#ifndef LLMBATCH_MODEL_FAMILIES_ROPE_H
#define LLMBATCH_MODEL_FAMILIES_ROPE_H

#include "family.h"

typedef struct {
    const json_t *parameters; /* may be NULL */
    const char *theta_key;    /* the setting that gives rope_theta where they lack it */
    bool may_be_partial, may_be_proportional, has_longrope;
    int32_t rotary_size; /* where no partial_rotary_factor is given; 0: the whole head */
} RopeSource;

RopeSource rope_usual_source(const Description *model);
bool rope_is_by_layer_type(const json_t *parameters);

/* The config owns the result, which after a refusal is harmless. */
const Rope *rope_read(const Description *model, RopeSource source, int32_t head_size);

/* What a scaled RoPE's mscale_all_dim multiplies the scores of latent attention by. */
double rope_score_gain(const Description *model, RopeSource source);

/* NULL leaves the sublayer without positions. */
void rope_assign(Sublayer *attention, const Rope *rope);

/* Both of those, for a model's only RoPE, whose scaling also sets the model's longest row. */
void rope_read_for_model(const Description *model, RopeSource source, Sublayer *attention);

/* For a model whose rope_scaling is only for its global layers. The config's length stands, since
 * it is the one that the scaling has already extended. */
void rope_read_by_layer_type(const Description *model, const char *local_theta_key,
                             Sublayer *global, Sublayer *local);

#endif
