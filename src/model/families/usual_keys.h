/* The keys of config.json that many families share. One that a family does not list is absent. */
#ifndef LLMBATCH_MODEL_FAMILIES_USUAL_KEYS_H
#define LLMBATCH_MODEL_FAMILIES_USUAL_KEYS_H

#include "family.h"

/* The vocabulary, the hidden size, the layers, the length, the norms' epsilon and the head. */
void read_model_settings(const Description *model);

/* For a setting of which the forward pass has only the published value. */
void refuse_other_number(const Description *model, const char *key, double published);
void refuse_other_word(const Description *model, const char *key, const char *published);

/* Where the config is multimodal, its text model's tensors are under model.language_model. */
void name_text_model(const Description *model);

/* The heads and attention_bias, with the model's one RoPE or with none yet. */
Sublayer read_attention(const Description *model);
Sublayer read_attention_without_rope(const Description *model);

Sublayer read_mlp(const Description *model);

/* With an expert_count of 0 for a config that has none. */
Sublayer read_moe(const Description *model);

void read_shared_expert(const Description *model, Sublayer *moe);

/* By decoder_sparse_step and mlp_only_layers. */
bool read_layer_has_experts(const Description *model, int32_t layer);

/* sliding_window, or 0. */
int32_t read_window(const Description *model);

/* Whether a layer is of the family's one type beside full attention, or has the window: as
 * layer_types says, or else `by_default`. */
bool read_layer_is(const Description *model, int32_t layer, const char *other_type,
                   bool by_default);
bool read_layer_slides(const Description *model, int32_t layer, bool by_default);

void add_layer(const Description *model, int32_t layer, Sublayer mixer, Sublayer feed_forward);

/* Adds all the layers, where they are alike. */
void add_layers(const Description *model, Sublayer mixer, Sublayer feed_forward);

#endif
