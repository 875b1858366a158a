/* Makes the output folder this job's, or finds that it already is. For rank 0.
 *
 * Resuming rests on three things. The manifest is published once, so every job on the folder has
 * the same edges and date. A part that has its name is whole. And a part depends only on its own
 * records, so it does not matter who makes it, or how often. */
#ifndef LLMBATCH_JOB_CLAIM_H
#define LLMBATCH_JOB_CLAIM_H

#include "input_stamp.h"
#include "llmbatch/cluster/layout.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/time_estimate.h"
#include "llmbatch/store/lacking_rows.h"
#include "llmbatch/store/part_reader.h"

typedef struct {
    Manifest *manifest;  /* the folder's */
    InputStamp *stamps;  /* of the inputs, as they were when found to be the manifest's */
    StoredOrigin origin; /* of the run that began the work; all zeros if this one will */
    PartShare share;
    ReplicaSize size;
    ARRAY(int64_t) missing; /* this share's parts that do not exist yet, ascending */
    int64_t missing_work;   /* see lacking_rows_work() */
    LackingRows *lacking;   /* with --after, while a part is missing */
    bool is_resumed;        /* some part exists */
} Claim;

/* Sets only the claim's manifest and stamps, publishing a manifest if the folder has none. Needs no
 * MPI. Returns EXIT_DONE, EXIT_REFUSED, or EXIT_FAILED if the folder cannot be written. */
MUST_CHECK ExitCode claim_manifest(const Options *options, const Teacher *teacher,
                                   const Layout *layout, GpuSpeeds speeds, Manifest *ours,
                                   Claim *claim, Error *error);

/* That and the rest. `ours` comes from identity_describe() and is completed here. On failure too,
 * the caller frees the claim. */
MUST_CHECK bool claim_output(const Options *options, const Teacher *teacher, const Layout *layout,
                             Manifest *ours, Claim *claim, Error *error);
void claim_free(Claim *claim);

/* What templates take for now. */
time_t claim_date(const Manifest *manifest);

#endif
