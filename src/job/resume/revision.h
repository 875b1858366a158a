/* Folders that were begun at an earlier INPUT_REVISION. Such a folder resumes with the command that
 * began it. Its remaining parts are read as a new job would read them, except that nothing which
 * would refuse the whole job is held against it. */
#ifndef LLMBATCH_JOB_REVISION_H
#define LLMBATCH_JOB_REVISION_H

#include "llmbatch/job/teacher.h"
#include "llmbatch/store/manifest.h"

/* A key of a manifest's model. Version 0.1.0 did not round that scale, so its folders lack the key,
 * and so do those that grow from them by --after. */
#define ROUNDS_EMBEDDING_SCALE "rounds_embedding_scale"

/* Has the model compute as it did for the folder's first parts. Comes before any thread shares it.
 */
void revision_adopt_arithmetic(Teacher *teacher, const Manifest *manifest, bool warns);

/* The rules for the folder's records. They borrow as teacher_rules() does. */
ExampleRules revision_rules(const Teacher *teacher, const Options *options,
                            const Manifest *manifest);

/* The checks that such a folder is spared, for a job that is about to begin a folder. */
MUST_CHECK bool revision_check_new_job(const Teacher *teacher, const Options *options,
                                       Error *error);

/* For such a folder, reads the first records again. Warns of those that give other rows than are
 * stored, and of those still to do whose form is read in a new way. Does nothing for any other. */
void revision_review(const Teacher *teacher, const Options *options, const Manifest *manifest);

#endif
