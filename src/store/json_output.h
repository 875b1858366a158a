/* JSON as the output folder holds it. */
#ifndef LLMBATCH_STORE_JSON_OUTPUT_H
#define LLMBATCH_STORE_JSON_OUTPUT_H

#include "llmbatch/base/json.h"

/* Like json_write(), and ends the line. Reals have no more digits than their value needs, so a
 * user's 0.1 stays 0.1. DEL is escaped like other control characters, and so are the characters at
 * which Python's splitlines() would split. */
void json_write_line(Buffer *buffer, const json_t *value, size_t flags);

/* A new object that starts with "format", "format_version" and "job_id". */
json_t *json_stamped_object(const char *job_id);

/* Whether the text, which may be damaged further on, starts like such an object. */
bool json_is_stamped(Text text);

#endif
