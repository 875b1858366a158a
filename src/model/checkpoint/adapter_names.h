/* An adapter's tensors by plain names. An adapter names them as Transformers held the model in
 * memory, which differs among its versions and from a checkpoint's own names. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_ADAPTER_NAMES_H
#define LLMBATCH_MODEL_CHECKPOINT_ADAPTER_NAMES_H

#include "llmbatch/base/json.h"
#include "llmbatch/model/checkpoint.h"

typedef struct {
    const TensorList *tensors; /* borrowed */
    json_t *indices;           /* by plain name */
    bool *is_placed;
} AdapterNames;

AdapterNames adapter_names_create(const TensorList *tensors);
void adapter_names_free(AdapterNames *names);

/* The tensor named `module`.`end` in any spelling, or NULL. */
const Tensor *adapter_names_find(const AdapterNames *names, const char *module, const char *end);

/* The module that holds one of its LoRA tensors, as Transformers names it. The caller frees it. */
char *adapter_names_module(const Tensor *tensor);

/* Notes that a tensor has its place. Fails unless its type can be merged. */
MUST_CHECK bool adapter_names_place(AdapterNames *names, const Tensor *tensor, Error *error);

/* Fails if a tensor that bears on text has no place. */
MUST_CHECK bool adapter_names_check_placed(const AdapterNames *names, Error *error);

#endif
