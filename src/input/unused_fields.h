/* The fields that a record's row does not show: each is noted or, if --field asked for it, makes
 * the record a reject. Both functions come after the row is read, and before fields_finish(). */
#ifndef LLMBATCH_INPUT_UNUSED_FIELDS_H
#define LLMBATCH_INPUT_UNUSED_FIELDS_H

#include "fields.h"

/* Fails unless the row is what --field asked for. */
MUST_CHECK bool unused_fields_check(const Fields *fields, const ExampleRules *rules,
                                    const Example *example, Error *reason);

void unused_fields_note(const Fields *fields, RecordNotes *notes);

/* Whether the record has settings that steer or stop an answer, which revision 0 left unused. */
bool unused_fields_would_steer(const Fields *fields);

#endif
