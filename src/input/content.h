/* What a message says: its content, which may be in parts, and its reasoning. */
#ifndef LLMBATCH_INPUT_CONTENT_H
#define LLMBATCH_INPUT_CONTENT_H

#include "dialect.h"

/* Leaves only text in a list of parts, or makes it one string if the template reads no parts.
 * Parts that are reasoning or calls become the message's own. The parts have no padding.
 * `tools` may be NULL. */
MUST_CHECK bool content_settle_parts(json_t *message, const Dialect *dialect, const json_t *tools,
                                     Error *reason);

/* For a turn that is a call written out, maybe after a think block: the content becomes the
 * message's calls and reasoning. */
MUST_CHECK bool content_read_as_call(json_t *message, const Dialect *dialect, const json_t *tools,
                                     Error *reason);

/* The message's reasoning under any of its names, borrowed, or NULL. */
json_t *content_find_reasoning(const json_t *message);

/* Puts the reasoning where the template reads it. */
void content_place_reasoning(json_t *message, const Dialect *dialect);

#endif
