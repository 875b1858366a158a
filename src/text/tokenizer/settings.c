#include "settings.h"

#include "characters.h"

const char *setting_name(const json_t *object, const char *key) {
    return json_text(json_object_get(object, key)).data;
}

bool setting_has_type(const json_t *object, const char *type) {
    return strcmp(setting_name(object, "type"), type) == 0;
}

static bool is_listed(const char *key, const char *list) {
    while (*list) {
        Text word = {list, strcspn(list, " ")};
        if (text_equal(word, text_of(key))) {
            return true;
        }
        list += word.size + (list[word.size] == ' ');
    }
    return false;
}

bool settings_known(const json_t *object, const char *known, Error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach ((json_t *)object, key, value) {
        if (strcmp(key, "type") != 0 && !is_listed(key, known)) {
            return FAIL(error, "the option \"%s\" is not supported", key);
        }
    }
    return true;
}

bool setting_flag(const json_t *object, const char *key, bool *flag, Error *error) {
    const json_t *value = json_member(object, key);
    if (value && !json_is_boolean(value)) {
        return FAIL(error, "\"%s\" must be true or false", key);
    }
    *flag = value ? json_is_true(value) : *flag;
    return true;
}

bool setting_text(const json_t *object, const char *key, Text *text, Error *error) {
    const json_t *value = json_object_get(object, key);
    *text = json_text(value);
    return json_is_string(value) || FAIL(error, "\"%s\" must be a string", key);
}

bool setting_character(const json_t *object, const char *key, Text *text, Error *error) {
    *text = json_text(json_object_get(object, key));
    return (text->size > 0 && character_at(text->data).size == text->size) ||
           FAIL(error, "\"%s\" must be one character", key);
}

bool setting_list(const json_t *object, const char *key, const json_t **list, Error *error) {
    *list = json_object_get(object, key);
    return json_is_array(*list) || FAIL(error, "\"%s\" must be a list", key);
}

bool settings_read_steps(const json_t *step, const char *list_key, StepReader *read, void *target,
                         Error *error) {
    Text type;
    if (!step) {
        return true;
    }
    if (!setting_text(step, "type", &type, error)) {
        return false;
    }
    if (!setting_has_type(step, "Sequence")) {
        return read(target, step, error) || FAIL_WITHIN(error, "%s", type.data);
    }
    const json_t *list = NULL;
    bool ok = settings_known(step, list_key, error) && setting_list(step, list_key, &list, error);
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        ok = settings_read_steps(json_array_get(list, i), list_key, read, target, error);
    }
    return ok;
}
