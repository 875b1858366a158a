/* From an option's text to its value. */
#include <ctype.h>
#include <errno.h>

#include "option_table.h"

/* Of a list's items, so that a JSON array can be given too. */
static const char separators[] = "[], \t";

static bool is_blank(const char *text) {
    return text[strspn(text, " \t\r\n")] == '\0';
}

/* Reads an integer within the option's range, and moves `text` past it. */
static bool take_integer(const Option *option, const char **text, int64_t *value) {
    char *end = NULL;
    errno = 0;
    *value = strtoll(*text, &end, 10);
    bool ok = end != *text && errno == 0 && (double)*value >= option->low &&
              (double)*value <= option->high;
    *text = end;
    return ok;
}

static bool set_integer(const Option *option, const char *text, int64_t *value, Error *error) {
    if (take_integer(option, &text, value) && is_blank(text)) {
        return true;
    }
    if (option->high > 1e18) {
        return option->low < 0 ? FAIL(error, "a whole number")
                               : FAIL(error, "a whole number from %.0f up", option->low);
    }
    return FAIL(error, "a whole number from %.0f to %.0f%s", option->low, option->high,
                option->kind == VALUE_LOGPROBS ? ", or 'all'" : "");
}

static bool set_real(const Option *option, const char *text, double *value, Error *error) {
    char *end = NULL;
    *value = strtod(text, &end) + 0.0; /* -0 is 0 */
    if (end != text && is_blank(end) && *value >= option->low && *value <= option->high) {
        return true;
    }
    bool excludes_zero = option->low > 0 && option->low < 1e-6;
    return excludes_zero ? FAIL(error, "a number above 0, up to %g", option->high)
                         : FAIL(error, "a number from %g to %g", option->low, option->high);
}

/* The index of `text` among words split by |, or -1. */
static int find_word(const char *words, const char *text) {
    for (int index = 0;; index++) {
        size_t length = strcspn(words, "|");
        if (strlen(text) == length && strncasecmp(words, text, length) == 0) {
            return index;
        }
        if (words[length] == '\0') {
            return -1;
        }
        words += length + 1;
    }
}

static bool set_switch(const char *text, bool *value, Error *error) {
    int index = find_word("0|1|false|true|no|yes|off|on", text);
    *value = index % 2 == 1;
    return index >= 0 || FAIL(error, "true or false");
}

static bool set_shard(const Option *option, const char *text, PartShare *share, Error *error) {
    int64_t index = 0;
    int64_t count = 0;
    bool ok = strcmp(text, "array") == 0 ||
              (take_integer(option, &text, &index) && *text++ == '/' &&
               take_integer(option, &text, &count) && is_blank(text) && index < count);
    *share = (PartShare){(int32_t)index, (int32_t)count};
    return ok || FAIL(error, "'array', or I/N with I from 0 to N-1");
}

static bool take_mark(const char **text, char mark) {
    bool is_there = **text == mark;
    *text += is_there;
    return is_there;
}

/* Reads FIRST[-LAST[:STEP]], and adds it to the array. */
static bool take_range(const Option *option, const char **text, ArrayIndices *array) {
    int64_t first = 0;
    int64_t step = 1;
    bool ok = take_integer(option, text, &first);
    int64_t last = first;
    if (ok && take_mark(text, '-')) {
        ok = take_integer(option, text, &last) &&
             (!take_mark(text, ':') || take_integer(option, text, &step));
    }
    if (!ok || last < first || step < 1 || array->count > option->high) {
        return false;
    }
    bool is_only = array->count == 0;
    array->first = (int32_t)(is_only ? first : MIN(array->first, first));
    array->last = (int32_t)MAX(array->last, last - (last - first) % step);
    array->count += (int32_t)((last - first) / step + 1);
    array->step = (int32_t)(is_only ? step : 1);
    return true;
}

/* As sbatch --array takes them. The limit after a % is Slurm's concern. */
static bool set_indices(const Option *option, const char *text, ArrayIndices *array, Error *error) {
    *array = (ArrayIndices){0};
    bool ok = take_range(option, &text, array);
    while (ok && take_mark(&text, ',')) {
        ok = take_range(option, &text, array);
    }
    int64_t at_once = 0;
    ok = ok && (!take_mark(&text, '%') || take_integer(option, &text, &at_once)) && is_blank(text);
    return ok || FAIL(error, "indices as sbatch takes them, such as 0-15");
}

static bool set_temperatures(const Option *option, const char *text, Temperatures *list,
                             Error *error) {
    *list = (Temperatures){0};
    while (*(text += strspn(text, separators))) {
        char *end = NULL;
        double value = strtod(text, &end);
        bool ok = value >= option->low && value <= option->high && strchr(separators, *end) &&
                  list->count < MAX_TEMPERATURES;
        for (int32_t i = 0; i < list->count; i++) {
            ok = ok && list->values[i] != value;
        }
        if (!ok) {
            return FAIL(error, "up to %d different numbers from %g to %g, split by commas",
                        MAX_TEMPERATURES, option->low, option->high);
        }
        list->values[list->count++] = value;
        text = end;
    }
    return true;
}

static bool set_object(Text text, json_t **object, Error *error) {
    json_error_t syntax = {.text = "this is another kind of value"};
    json_decref(*object);
    *object = json_loadb(text.data, text.size, JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES, &syntax);
    return json_is_object(*object) || FAIL(error, "a JSON object (%s)", syntax.text);
}

static bool add_text(Text text, json_t **texts, Error *error) {
    *texts = *texts ? *texts : json_array();
    return (text.size > 0 &&
            json_array_append_new(*texts, json_stringn(text.data, text.size)) == 0) ||
           FAIL(error, "UTF-8 text that is not empty");
}

static bool add_path(Text text, json_t **paths, Error *error) {
    *paths = *paths ? *paths : json_array();
    json_push(*paths, json_stringn_nocheck(text.data, text.size));
    return text.size > 0 || FAIL(error, "a path");
}

static bool add_ids(const Option *option, const char *text, json_t **ids, Error *error) {
    *ids = *ids ? *ids : json_array();
    while (*(text += strspn(text, separators))) {
        int64_t id = 0;
        if (!isdigit((unsigned char)*text) || !take_integer(option, &text, &id)) {
            return FAIL(error, "token ids, split by commas");
        }
        json_push(*ids, json_integer(id));
    }
    return true;
}

static bool add_field(const char *text, json_t **fields, Error *error) {
    *fields = *fields ? *fields : json_object();
    size_t length = strcspn(text, "=");
    bool ok = length > 0 && text[length] == '=' && text[length + 1] != '\0' &&
              !json_object_getn(*fields, text, length) &&
              json_object_setn_new(*fields, text, length, json_string(text + length + 1)) == 0;
    return ok || FAIL(error, "KEY=NAME, such as prompt=question, with each KEY once");
}

bool option_set(const Option *option, Text text, Options *options, Error *error) {
    void *field = (char *)options + option->offset;
    switch (option->kind) {
    case VALUE_SWITCH:
        return set_switch(text.data, field, error);
    case VALUE_PATH:
    case VALUE_WORD:
        free(*(char **)field);
        *(char **)field = string_copy(text.data);
        return text.size > 0 || FAIL(error, "%s", option->kind == VALUE_PATH ? "a path" : "a word");
    case VALUE_LOGPROBS:
        *(int64_t *)field = 0;
        return strcmp(text.data, "all") == 0 || set_integer(option, text.data, field, error);
    case VALUE_INTEGER:
        return set_integer(option, text.data, field, error);
    case VALUE_REAL:
        return set_real(option, text.data, field, error);
    case VALUE_CHOICE:
        *(int *)field = find_word(option->placeholder, text.data);
        return *(int *)field >= 0 || FAIL(error, "one of %s", option->placeholder);
    case VALUE_SHARD:
        return set_shard(option, text.data, field, error);
    case VALUE_INDICES:
        return set_indices(option, text.data, field, error);
    case VALUE_TEMPERATURES:
        return set_temperatures(option, text.data, field, error);
    case VALUE_OBJECT:
        return set_object(text, field, error);
    case VALUE_TEXTS:
        return add_text(text, field, error);
    case VALUE_PATHS:
        return add_path(text, field, error);
    case VALUE_IDS:
        return add_ids(option, text.data, field, error);
    default:
        return add_field(text.data, field, error);
    }
}

void options_free(Options *options) {
    for (const Option *option = option_table; option->name; option++) {
        void *field = (char *)options + option->offset;
        if (option->kind == VALUE_PATH || option->kind == VALUE_WORD) {
            free(*(char **)field);
        } else if (option->kind >= VALUE_OBJECT) {
            json_decref(*(json_t **)field);
        }
    }
    for (size_t i = 0; i < options->operands.count; i++) {
        free(options->operands.items[i]);
    }
    free(options->operands.items);
    input_folders_free(options->input_folders);
    json_decref(options->common);
}
