/* The keys of DeepSeek-V3's experts, which GLM has too. */
#ifndef LLMBATCH_MODEL_FAMILIES_DEEPSEEK_MOE_H
#define LLMBATCH_MODEL_FAMILIES_DEEPSEEK_MOE_H

#include "family.h"

/* With a sigmoid router, and a shared expert that has no gate. */
Sublayer read_deepseek_moe(const Description *model);

/* The first layers, which have an MLP instead. */
int32_t read_dense_layer_count(const Description *model);

void read_mtp_layers(const Description *model);

#endif
