/* A model's safetensors files, mapped into memory. model_load() reads ahead of what it touches.
 * A Checkpoint never changes, and threads share it. */
#ifndef LLMBATCH_MODEL_CHECKPOINT_H
#define LLMBATCH_MODEL_CHECKPOINT_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/number_type.h"

enum { MAX_TENSOR_RANK = 8 };

typedef struct {
    char *name;
    const char *type_name; /* as safetensors spells it; static */
    bool is_float;         /* of a NumberType, which `type` then is */
    NumberType type;
    int32_t rank;
    int64_t shape[MAX_TENSOR_RANK];
    Text bytes; /* within the file */
} Tensor;

typedef ARRAY(Tensor) TensorList;

/* Checks a whole file's header against its size and appends its tensors, whose names the caller
 * frees, also after a failure. `header` gets the header's JSON. */
MUST_CHECK bool safetensors_parse(Text file, TensorList *tensors, Text *header, Error *error);

typedef struct Checkpoint Checkpoint;

MUST_CHECK bool checkpoint_exists(const char *directory, bool *exists, Error *error);

/* model.safetensors, or else the files that model.safetensors.index.json names. */
Checkpoint *checkpoint_open(const char *directory, Error *error);
Checkpoint *checkpoint_open_file(const char *directory, const char *name, Error *error);
void checkpoint_close(Checkpoint *checkpoint); /* accepts NULL */

/* In the order of their names. */
const TensorList *checkpoint_tensors(const Checkpoint *checkpoint);
const Tensor *checkpoint_find(const Checkpoint *checkpoint, const char *name); /* or NULL */

/* Of the headers and 4 KiB of every tensor. */
uint64_t checkpoint_hash(const Checkpoint *checkpoint);

#endif
