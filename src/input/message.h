/* One turn of a chat. Messages returned are new references. */
#ifndef LLMBATCH_INPUT_MESSAGE_H
#define LLMBATCH_INPUT_MESSAGE_H

#include "llmbatch/base/json.h"

json_t *message_create(const char *role, Text content);

/* A turn as a dataset has it, with role and content or ShareGPT's from and value, as a template
 * takes it. Content in parts becomes one string, unless `keep_parts`. */
json_t *message_read(const json_t *turn, bool keep_parts, Error *reason);

bool message_is_from(const json_t *message, const char *role);

/* Whether the role is none of system, user, assistant and tool. */
bool message_has_rare_role(const json_t *message);

/* Removes an object's members that are null; does nothing to other values. */
void message_drop_nulls(json_t *object);

#endif
