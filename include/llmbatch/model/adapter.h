/* A LoRA adapter as PEFT saves it, placed in a model. Its file is mapped, and each worker merges
 * its own slice as the weights load. An Adapter never changes, and threads share it. */
#ifndef LLMBATCH_MODEL_ADAPTER_H
#define LLMBATCH_MODEL_ADAPTER_H

#include "llmbatch/model/checkpoint.h"
#include "llmbatch/model/config.h"

#define ADAPTER_CONFIG "adapter_config.json"

typedef struct Adapter Adapter;

/* Refuses by name any setting or tensor that cannot be merged. `base` has been matched with the
 * config and must outlive the adapter; it is NULL for a plan without weights. A tied output head
 * becomes a matrix of its own in the config if the adapter sets it apart from the embedding. */
Adapter *adapter_open(const char *directory, ModelConfig *config, const Checkpoint *base,
                      Error *error);
void adapter_close(Adapter *adapter); /* accepts NULL */

/* Of its tensors, as checkpoint_hash(), and of the settings that reach a weight. */
uint64_t adapter_hash(const Adapter *adapter);

#endif
