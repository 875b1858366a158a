/* The one pass over a job's whole input: it hashes the records and cuts them into parts. */
#ifndef LLMBATCH_JOB_INPUT_SCAN_H
#define LLMBATCH_JOB_INPUT_SCAN_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/store/manifest.h"

/* What a planned part is sized for. */
typedef struct {
    const ModelConfig *config;
    const ExampleRules *rules;
    TargetFormat format;
    double replica_flops;
    int64_t takers; /* replicas, over all tasks of an array */
} PartSizing;

/* Sets the manifest's inputs and parts. Fails on an input with no usable record at its start. */
MUST_CHECK bool input_scan(const Options *options, const PartSizing *sizing, Manifest *manifest,
                           Error *error);

/* A new description of the inputs, to compare with a manifest's `known` one. It reads them only if
 * the file system shows them to have been touched since. */
json_t *input_scan_describe(const Options *options, const json_t *known, Error *error);

/* Extends a part's or a file's hash by one record. */
uint64_t input_scan_hash_record(uint64_t hash, const Record *record);

#endif
