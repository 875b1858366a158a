/* Typed reads from a config's JSON. The first error sticks, so a run of reads needs one check. */
#ifndef LLMBATCH_MODEL_CONFIG_READER_H
#define LLMBATCH_MODEL_CONFIG_READER_H

#include "llmbatch/base/json.h"

typedef struct {
    Error *error;
    bool failed;
} ConfigReader;

/* As a fallback: the key must be there. */
enum { REQUIRED = -1 };

#define CONFIG_REFUSE(reader, ...)                                                                 \
    ((reader)->failed ? (void)0 : error_set((reader)->error, __VA_ARGS__),                         \
     (void)((reader)->failed = true))

/* Each returns `fallback` for a key that is absent or null, and a harmless value after an error. */
int32_t config_count(ConfigReader *reader, const json_t *object, const char *key, int32_t least,
                     int32_t fallback);
double config_positive(ConfigReader *reader, const json_t *object, const char *key,
                       double fallback);
bool config_flag(ConfigReader *reader, const json_t *object, const char *key, bool fallback);
const char *config_word(ConfigReader *reader, const json_t *object, const char *key,
                        const char *fallback);
json_t *config_object(ConfigReader *reader, const json_t *object, const char *key); /* or NULL */

#endif
