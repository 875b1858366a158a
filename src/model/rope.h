/* Rotary position frequencies, from either spelling: rope_theta with rope_scaling, or
 * rope_parameters. */
#ifndef LLMBATCH_MODEL_ROPE_H
#define LLMBATCH_MODEL_ROPE_H

#include "config_reader.h"
#include "llmbatch/model/config.h"

/* Needs head_size and max_length. Sets `ropes`, and raises max_length where scaling extends it. */
void rope_read(ConfigReader *reader, const json_t *settings, ModelConfig *config);

#endif
