/* What a model's files declare about FP8 weights.
 *
 * A checkpoint's own tensors later decide which matrices are FP8. The declared lists of modules
 * serve a plan, and random weights, where there is no checkpoint. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_QUANTIZATION_H
#define LLMBATCH_MODEL_CHECKPOINT_QUANTIZATION_H

#include "llmbatch/model/config.h"

/* Reads config.json's `settings`, or else hf_quant_config.json. Needs all else in the config, and
 * sets its block size and what is FP8. Refuses any other quantisation by name. */
MUST_CHECK bool quantization_read(const char *directory, const json_t *settings,
                                  ModelConfig *config, Error *error);

#endif
