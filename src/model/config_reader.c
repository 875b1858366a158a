#include "config_reader.h"

/* Leaves room for sums of two lengths in an int32_t. */
enum { LARGEST_COUNT = 1 << 29 };

int32_t config_count(ConfigReader *reader, const json_t *object, const char *key, int32_t least,
                     int32_t fallback) {
    const json_t *value = json_member(object, key);
    int64_t count = fallback;
    if (value ? !json_whole_number(value, least, LARGEST_COUNT, &count) : fallback == REQUIRED) {
        CONFIG_REFUSE(reader, "'%s' must be a whole number from %d to %d", key, least,
                      LARGEST_COUNT);
        return 1;
    }
    return (int32_t)count;
}

double config_positive(ConfigReader *reader, const json_t *object, const char *key,
                       double fallback) {
    const json_t *value = json_member(object, key);
    if (value ? json_number_value(value) <= 0 : fallback == REQUIRED) {
        CONFIG_REFUSE(reader, "'%s' must be a positive number", key);
        return 1;
    }
    return value ? json_number_value(value) : fallback;
}

bool config_flag(ConfigReader *reader, const json_t *object, const char *key, bool fallback) {
    const json_t *value = json_member(object, key);
    if (value && !json_is_boolean(value)) {
        CONFIG_REFUSE(reader, "'%s' must be true or false", key);
    }
    return value ? json_is_true(value) : fallback;
}

const char *config_word(ConfigReader *reader, const json_t *object, const char *key,
                        const char *fallback) {
    const json_t *value = json_member(object, key);
    if (value && !json_is_string(value)) {
        CONFIG_REFUSE(reader, "'%s' must be a string", key);
    }
    return json_is_string(value) ? json_string_value(value) : fallback;
}

json_t *config_object(ConfigReader *reader, const json_t *object, const char *key) {
    json_t *value = json_member(object, key);
    if (value && !json_is_object(value)) {
        CONFIG_REFUSE(reader, "'%s' must be an object", key);
        return NULL;
    }
    return value;
}
