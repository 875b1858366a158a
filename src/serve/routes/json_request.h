/* What the requests of vLLM's and SGLang's clients have in common. */
#ifndef LLMBATCH_SERVE_JSON_REQUEST_H
#define LLMBATCH_SERVE_JSON_REQUEST_H

#include "llmbatch/base/json.h"
#include "protocol.h"

typedef bool JsonReader(const Service *service, json_t *body, Request *request, Refusal *refusal);

/* Parses the body, which must be an object, checks its `model`, and calls `read`. */
MUST_CHECK bool json_request_read(const Service *service, Text body, JsonReader *read,
                                  Request *request, Refusal *refusal);

/* Refuses a member that asks for what the reply would lack, such as an image or a second answer.
 * `read` names the members that the caller reads, and ends with NULL. `object` may be NULL. */
MUST_CHECK bool json_request_check_members(json_t *object, const char *const *read, Error *error);

/* Refuses a limit on new tokens that is more than `most`; the least is often 1, by vLLM's rule. */
MUST_CHECK bool json_request_check_scoring(const json_t *object, const char *name, int64_t most,
                                           Error *error);

/* Adds the row whose ids are `tokens`, a member called `name`. All tokens after the one at `start`
 * are its targets. */
MUST_CHECK bool json_request_add_row(const Service *service, const json_t *tokens, const char *name,
                                     int64_t start, int32_t top_count, Request *request,
                                     Refusal *refusal);

#endif
