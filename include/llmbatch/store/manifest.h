/* manifest.json: which job an output folder belongs to, and where its parts begin and end.
 * It is written once and never changes. A Manifest owns all that it points to. */
#ifndef LLMBATCH_STORE_MANIFEST_H
#define LLMBATCH_STORE_MANIFEST_H

#include "llmbatch/backend/step.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/number_type.h"
#include "llmbatch/input/records.h"
#include "llmbatch/replica/workload.h"

#define FORMAT_NAME "llmbatch"
#define MANIFEST_NAME "manifest.json"
enum { FORMAT_VERSION = 1 };

typedef struct {
    int32_t vocab_size;
    int32_t top_count; /* 0: the whole vocabulary */
    NumberType stored_type;
    double mass; /* below 1, the entries after those that reach it are cut */
    int32_t draw_count;
    Temperatures temperatures;
    bool has_origins; /* rows/origin and rows/replaces, which --after adds */
    int32_t query_count;
} TargetFormat;

typedef struct {
    InputPosition start;
    int64_t record_end;
    uint64_t hash; /* of the records, to notice an input that changed under a job */
    int64_t cost;  /* the scan's estimate, in microseconds of a replica; 0 in a manifest without */
} PartEdges;

/* What the part counts for in a job's progress, beside the others of its manifest. */
static inline int64_t part_work(const PartEdges *part) {
    return part->cost > 0 ? part->cost : part->record_end - part->start.record;
}

typedef struct {
    char job_id[33]; /* a hash of the job's identity, in hexadecimal */
    char date[21];   /* 2026-01-31T23:59:59Z */
    /* The store reads only the members named here; the rest is the job's to compare. */
    json_t *inputs;    /* an array of objects, each with "path" and "records" */
    json_t *model;     /* an object with "path" and "dummy" */
    json_t *tokenizer; /* an object, or null */
    json_t *settings;  /* an object */
    /* With --after, an array of objects with "job_id" and "path", and the date of the oldest. */
    json_t *forerunners;
    char template_date[21];
    TargetFormat format;
    int32_t input_revision; /* INPUT_REVISION when it was written; 0 if it has none */
    char device[96];        /* of the first job, like the three below */
    int32_t tensor_parallel_size;
    int32_t share_count; /* N of the first job's --shard I/N; else 1 */
    /* If it took them from a Slurm array, shard I was its task first_task + I * task_step. */
    int32_t first_task, task_step; /* else both are 0 */
    Workload workload;             /* as the scan estimated it; empty in a manifest without */
    PartEdges *parts;              /* they tile the records from 0 */
    int64_t part_count;
    int64_t *input_ends; /* for each input, the record after its last; only once it is parsed */
} Manifest;

/* What templates take for now. */
static inline const char *manifest_template_date(const Manifest *manifest) {
    return manifest->forerunners ? manifest->template_date : manifest->date;
}

typedef struct {
    char text[33];
} JobId;

/* The hash of the inputs, model, tokenizer and settings, less their "path" and "stamp". */
JobId manifest_derive_job_id(const Manifest *manifest);

/* Sets `*manifest` to NULL where the folder, or its manifest, does not exist. A failure without a
 * system_code means that the file was read, and is damaged, changed or not ours. */
MUST_CHECK bool manifest_read(const char *folder, Manifest **manifest, Error *error);

/* Fails unless the folder's manifest is still this one. Cheap enough to call for each part. */
MUST_CHECK bool manifest_check_current(const char *folder, const Manifest *manifest, Error *error);

/* Creates the folder and publishes the manifest with link(), unless one is there. Either way, what
 * counts is what manifest_read() finds afterwards. */
MUST_CHECK bool manifest_publish(const char *folder, const Manifest *manifest, Error *error);

/* The file's text and back, also for sending between ranks. */
void manifest_format(const Manifest *manifest, Buffer *text);
Manifest *manifest_parse(Text text, Error *error);

/* The same as manifest_read(), but a folder without one is an error. */
Manifest *manifest_require(const char *folder, Error *error);

/* A new array of the format's temperatures. */
json_t *manifest_temperatures(const TargetFormat *format);

int64_t manifest_record_count(const Manifest *manifest);

/* The index of the input that holds one of the records, for a manifest that was parsed. */
int64_t manifest_input_of(const Manifest *manifest, int64_t record);

void manifest_free(Manifest *manifest); /* accepts NULL */

#endif
