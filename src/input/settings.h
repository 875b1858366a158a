/* The sampling settings that a record sets for itself. */
#ifndef LLMBATCH_INPUT_SETTINGS_H
#define LLMBATCH_INPUT_SETTINGS_H

#include "fields.h"
#include "llmbatch/input/example.h"

/* Fills `settings`, whose `stop` the caller releases whatever the result. */
MUST_CHECK bool row_settings_read(Fields *fields, const GenerationSettings *defaults,
                                  GenerationSettings *settings, Error *reason);

/* Fails unless the list, which may be NULL, is within the limits of example.h. */
MUST_CHECK bool row_settings_check_stops(const json_t *stops, Error *error);

#endif
