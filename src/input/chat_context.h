/* What a record gives its template besides the messages. */
#ifndef LLMBATCH_INPUT_CHAT_CONTEXT_H
#define LLMBATCH_INPUT_CHAT_CONTEXT_H

#include "dialect.h"
#include "fields.h"

/* Sets `*tools` to a list of one or more schemas, or to NULL. The caller releases it, whatever the
 * result. */
MUST_CHECK bool chat_context_read_tools(Fields *fields, json_t **tools, Error *reason);

/* Puts the record's chat_template_kwargs and documents into the object `variables`. */
MUST_CHECK bool chat_context_read_variables(Fields *fields, const Dialect *dialect,
                                            json_t *variables, Error *reason);

#endif
