/* A chat's tools and its calls of them, from the spellings of datasets to the one that the template
 * reads. Everything is changed in place. */
#ifndef LLMBATCH_INPUT_TOOLS_H
#define LLMBATCH_INPUT_TOOLS_H

#include "dialect.h"

/* Puts {"type": "function", "function": ...} around each schema that lacks it. */
void tools_wrap_schemas(json_t *tools);

/* Makes the message's own `tool_calls` a list, or absent. `tools` may be NULL. */
MUST_CHECK bool tool_calls_read(json_t *message, const json_t *tools, Error *reason);

/* Adds to them from `functions`: {"name", "arguments"} or a list of such, maybe inside a string. */
MUST_CHECK bool tool_calls_add(json_t *message, json_t *functions, const json_t *tools,
                               Error *reason);

/* Gives their arguments the form that the template reads. */
MUST_CHECK bool tool_calls_settle_arguments(json_t *message, const Dialect *dialect, Error *reason);

/* Gives the calls and results of a whole chat the ids and the content that the template demands. */
void tool_calls_complete(json_t *messages, const Dialect *dialect);

#endif
