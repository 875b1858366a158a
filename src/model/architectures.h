/* The families of models, and which keys of config.json each of them reads. */
#ifndef LLMBATCH_MODEL_ARCHITECTURES_H
#define LLMBATCH_MODEL_ARCHITECTURES_H

#include "config_reader.h"
#include "llmbatch/model/config.h"

/* Finds the family of config->source, and sets `architecture`, `features` and `spelling` as it has
 * them. Returns just the keys that the family reads, each with the config's value or else the
 * default; the caller releases them. Refuses any other family, and then returns NULL. */
json_t *architecture_settings(ConfigReader *reader, ModelConfig *config);

#endif
