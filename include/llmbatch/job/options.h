/* What the user asked for, from flags, environment and --config. src/cli fills it in and owns what
 * it points to; everything else only reads it. */
#ifndef LLMBATCH_JOB_OPTIONS_H
#define LLMBATCH_JOB_OPTIONS_H

#include "llmbatch/backend/step.h"
#include "llmbatch/input/example.h"
#include "llmbatch/store/input_folders.h"

typedef enum { DEVICE_AUTO, DEVICE_CUDA, DEVICE_CPU } DeviceChoice;
typedef enum { DTYPE_AUTO, DTYPE_BFLOAT16, DTYPE_FLOAT16 } DtypeChoice;
typedef enum { QUANTIZATION_AUTO, QUANTIZATION_FP8 } QuantizationChoice;
typedef enum { KV_CACHE_AUTO, KV_CACHE_FP8 } KvCacheChoice;
typedef enum { STORE_FLOAT16, STORE_FLOAT32 } StoreChoice;
typedef enum { TARGETS_RESPONSE, TARGETS_ALL } TargetsChoice;
typedef enum { GENERATION_CONFIG_NONE, GENERATION_CONFIG_AUTO } GenerationConfigChoice;
typedef enum { LOAD_AUTO, LOAD_DUMMY } LoadChoice;

/* What --shard I/N names: the parts whose index mod N is I. In code, "shard" is a tensor shard. */
typedef struct {
    int32_t index, count;
} PartShare;

/* A Slurm array's indices, as its tasks are told them: `step` is 1 for any list, such as 2,4,6. */
typedef struct {
    int32_t first, last, count, step;
} ArrayIndices;

/* A choice is held as an int. A size of 0, or a NULL, was not given and is planned. */
typedef struct {
    ARRAY(char *) operands;      /* the inputs, with each @LIST expanded, or the output folder */
    InputFolders *input_folders; /* whose parts are among those inputs; or NULL */
    char *model;
    char *lora;
    char *output; /* for a job, never NULL */
    char *config;
    json_t *after; /* an array of paths, in any bytes; or NULL */
    /* The text of each option that all ranks must have alike, by its name. */
    json_t *common;

    int64_t logprobs; /* 0: all */
    int store;
    double mass;
    int64_t draws, query_ids;
    Temperatures kd_temperatures;

    int task, targets;
    bool chat, regenerate, truncate;
    bool split_long, split_packed, preference;
    int64_t split_overlap;
    char *chat_template;
    json_t *chat_template_kwargs;
    json_t *fields;
    int64_t max_model_len;

    GenerationSettings generation;
    json_t *stop_token_ids;
    bool ignore_eos;
    json_t *reasoning_config;
    int generation_config; /* what it gave is in `generation` already */

    int device, dtype, quantization, kv_cache_dtype, load_format;
    int64_t tensor_parallel_size, pipeline_parallel_size, max_num_seqs, max_num_batched_tokens;
    double gpu_memory_utilization;
    int64_t kv_cache_memory_bytes;
    double swap_space; /* in GiB; negative: planned */
    bool refill, no_prefix_sharing, enforce_eager;
    int64_t workers_per_device, threads;
    bool allow_shared_gpu;

    int64_t part_rows, limit;
    bool overwrite;
    PartShare share; /* a count of 0: from the Slurm array */
    double timeout, max_reject_fraction;

    /* For serve alone: */
    char *host, *api_key, *address_file, *served_model_name;
    int64_t port, client_timeout;
    int64_t max_request_bytes, max_request_tokens, max_queued_tokens;

    int64_t gpus, gpus_per_node;                                 /* plan, prepare */
    int gpu_type;                                                /* the same */
    double gpu_memory;                                           /* the same, in GiB */
    ArrayIndices array;                                          /* the same */
    int64_t sample;                                              /* plan */
    bool prepare;                                                /* plan */
    double gpu_tflops, gpu_bandwidth, link_speed, network_speed; /* plan; the last three in GB/s */
    bool json;                                                   /* plan, doctor, status */
    bool text;                                                   /* tokenize */
    bool rejects;                                                /* status */
    int64_t record;                                              /* show; -1: the first few */
} Options;

static inline Reading options_reading(const Options *options, ReadDepth depth) {
    return (Reading){depth, options->fields,
                     options->input_folders ? &options->input_folders->source : NULL};
}

static inline bool rejects_are_allowed(const Options *options, int64_t rejects, int64_t records) {
    return rejects == 0 || (double)rejects / (double)records <= options->max_reject_fraction;
}

#endif
