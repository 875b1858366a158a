#include "padding.h"

typedef bool NullIsMeant(const json_t *schema, const char *key);

static void drop_nulls(json_t *object, NullIsMeant *is_meant, const json_t *schema) {
    const char *key = NULL;
    json_t *value = NULL;
    void *next = NULL;
    json_object_foreach_safe(object, next, key, value) {
        if (json_is_null(value) && !(is_meant && is_meant(schema, key))) {
            REQUIRE(json_object_del(object, key) == 0);
        }
    }
}

void padding_drop(json_t *object) {
    drop_nulls(object, NULL, NULL);
}

/* Whether `names` is that string, or a list that has it. */
static bool has_name(const json_t *names, const char *name) {
    for (size_t i = 0; i < json_array_size(names); i++) {
        if (text_equal(json_text(json_array_get(names, i)), text_of(name))) {
            return true;
        }
    }
    return json_is_string(names) && text_equal(json_text(names), text_of(name));
}

static bool allows_null(const json_t *schema) {
    const json_t *choices = json_member(schema, json_member(schema, "anyOf") ? "anyOf" : "oneOf");
    for (size_t i = 0; i < json_array_size(choices); i++) {
        if (allows_null(json_array_get(choices, i))) {
            return true;
        }
    }
    return has_name(json_object_get(schema, "type"), "null") ||
           json_is_true(json_object_get(schema, "nullable"));
}

static bool is_null_literal(const json_t *schema, const char *key) {
    return (strcmp(key, "default") == 0 || strcmp(key, "const") == 0) && allows_null(schema);
}

void padding_drop_from_schema(json_t *schema) {
    for (size_t i = 0; i < json_array_size(schema); i++) {
        padding_drop_from_schema(json_array_get(schema, i));
    }
    drop_nulls(schema, is_null_literal, schema);
    const char *key = NULL;
    json_t *member = NULL;
    json_object_foreach (schema, key, member) {
        padding_drop_from_schema(member);
    }
}

static bool is_required(const json_t *schema, const char *key) {
    return has_name(json_object_get(schema, "required"), key);
}

void padding_drop_from_value(json_t *value, const json_t *schema) {
    for (size_t i = 0; i < json_array_size(value); i++) {
        padding_drop_from_value(json_array_get(value, i), json_object_get(schema, "items"));
    }
    drop_nulls(value, is_required, schema);
    const char *key = NULL;
    json_t *member = NULL;
    json_object_foreach (value, key, member) {
        padding_drop_from_value(member,
                                json_object_get(json_object_get(schema, "properties"), key));
    }
}
