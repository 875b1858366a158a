/* What the records held that did not reach the model: well-known fields without effect, and the
 * tokens that --truncate cut. These are plain counts, so those of threads and ranks add up. */
#ifndef LLMBATCH_INPUT_NOTES_H
#define LLMBATCH_INPUT_NOTES_H

#include "llmbatch/base/json.h"

enum { KNOWN_FIELD_COUNT = 72 };

/* Of one record. All zeros is empty. */
typedef struct {
    bool is_ignored[KNOWN_FIELD_COUNT];
    int64_t cut_tokens;
} RecordNotes;

/* Of many. All zeros is empty. */
typedef struct {
    int64_t ignored[KNOWN_FIELD_COUNT]; /* records, for each field */
    int64_t cut_records, cut_tokens;
} InputNotes;

/* Notes that the field had no effect. Does nothing for a name that is not counted. */
void record_notes_ignore(RecordNotes *notes, const char *name);

void input_notes_count(InputNotes *sum, const RecordNotes *record);
void input_notes_add(InputNotes *sum, const InputNotes *more);

/* A new array with a line for each thing noted, and what to do about it. */
json_t *input_notes_lines(const InputNotes *notes);

/* Logs those lines as warnings. */
void input_notes_warn(const InputNotes *notes);

/* A new object {FIELD: {"records": N, "advice": TEXT}} of the fields without effect. */
json_t *input_notes_ignored_fields(const InputNotes *notes);

#endif
