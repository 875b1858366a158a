/* Conveniences over jansson. Values returned are new references. */
#ifndef LLMBATCH_BASE_JSON_H
#define LLMBATCH_BASE_JSON_H

#include <jansson.h>

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

/* Reads a file that holds one JSON object; `flags` are jansson's. Errors name file and line. */
json_t *json_read_object(const char *path, size_t flags, Error *error);

/* Reads DIRECTORY/NAME of a model. Such files hold integers like 1e30 written out, so every number
 * comes back as a real. Infinity and NaN come back as Transformers 5 writes them, in an object
 * {"__float__": "NaN"}, which passes for no number. A file that is absent and not `required` gives
 * an empty object. */
json_t *json_read_model_file(const char *directory, const char *name, bool required, Error *error);

/* Whether `value` is a number, integer or real, that is whole and within [low, high]. */
MUST_CHECK bool json_whole_number(const json_t *value, int64_t low, int64_t high, int64_t *number);

/* The member, borrowed, or NULL where it is absent or null. */
json_t *json_member(const json_t *object, const char *key);

/* A string's bytes, borrowed; empty for any other value. */
Text json_text(const json_t *value);

/* A string from any bytes, such as a path: what is not UTF-8 becomes U+FFFD. */
json_t *json_string_lossy(Text text);

/* These take over the reference to `value`, and die where jansson fails. */
void json_put(json_t *object, const char *key, json_t *value);
void json_push(json_t *array, json_t *value);

/* Appends `value` to the buffer as JSON; `flags` are jansson's. */
void json_write(Buffer *buffer, const json_t *value, size_t flags);

/* Continues `hash` over the value, however it was spelled. The result may be stored. */
uint64_t json_hash(uint64_t hash, const json_t *value);

#endif
