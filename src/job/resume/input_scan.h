/* The pass over a job's whole input that hashes the records and cuts them into parts. Its result
 * does not depend on the number of threads. Of a table it decodes only a sample. */
#ifndef LLMBATCH_JOB_INPUT_SCAN_H
#define LLMBATCH_JOB_INPUT_SCAN_H

#include "input_pass.h"
#include "input_stamp.h"
#include "record_cost.h"

typedef struct {
    const Options *options;
    PartSizing *sizing;       /* the scan chooses its replica again, as it learns the workload */
    const InputStamp *stamps; /* taken before anything is read */
    /* Asked now and then whether the scan is still needed, or NULL. */
    bool (*is_needed)(void *context);
    void *context;
} ScanOrders;

/* Sets the manifest's inputs, workload and parts. Fails on an input with no usable record at its
 * start. */
MUST_CHECK PassResult input_scan(const ScanOrders *orders, Manifest *manifest, Error *error);

/* Extends a part's or a file's hash by one record. A table's row counts as it is stored. */
uint64_t input_scan_hash_record(uint64_t hash, const Record *record);

/* A new item of a manifest's `inputs`. */
json_t *input_scan_describe_file(const char *path, int64_t records, uint64_t hash,
                                 const InputStamp *stamp);

#endif
