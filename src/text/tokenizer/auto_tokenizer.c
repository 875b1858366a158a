#include "auto_tokenizer.h"

#include "llmbatch/base/memory.h"
#include "settings.h"
#include "tokenizer_class.h"

/* The folder's other files; an absent one is an empty object. */
typedef struct {
    json_t *config, *model_config;
    json_t *old_special_tokens, *old_added_tokens; /* count only without added_tokens_decoder */
} Files;

/* ---- Special tokens, which the settings name by their role ---- */

/* A token is a string, or an object with its content and options. */
static json_t *content_of(const json_t *token) {
    return json_is_object(token) ? json_object_get(token, "content") : (json_t *)token;
}

static bool is_among(const json_t *token, const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        if (json_equal(content_of(token), content_of(json_array_get(list, i)))) {
            return true;
        }
    }
    return false;
}

static void push_token(json_t *list, json_t *token) {
    if (json_is_string(token)) {
        json_push(list, json_pack("{sO sb}", "content", token, "special", true));
    } else if (json_is_string(content_of(token))) {
        json_push(list, json_copy(token));
    }
}

static bool names_further_role(const char *key) {
    for (size_t i = 0; i < ROLE_COUNT; i++) {
        if (strcmp(key, token_role_keys[i]) == 0) {
            return false;
        }
    }
    const char *last = strrchr(key, '_');
    return last && strcmp(last, "_token") == 0;
}

static json_t *tokens_with_roles(json_t *config) {
    json_t *list = json_array();
    for (size_t i = 0; i < ROLE_COUNT; i++) {
        push_token(list, json_object_get(config, token_role_keys[i]));
    }
    const char *key = NULL;
    json_t *token = NULL;
    json_object_foreach (config, key, token) {
        if (names_further_role(key)) {
            push_token(list, token);
        }
    }
    json_object_foreach (json_object_get(config, "extra_special_tokens"), key, token) {
        push_token(list, token);
    }
    return list;
}

static json_t *all_special_tokens(const json_t *config, json_t *with_roles) {
    json_t *list = json_copy(with_roles);
    const json_t *extra = json_object_get(config, "extra_special_tokens");
    extra = extra ? extra : json_object_get(config, "additional_special_tokens");
    for (size_t i = 0; i < json_array_size(extra); i++) {
        push_token(list, json_array_get(extra, i));
    }
    return list;
}

/* Lets special_tokens_map.json overrule the config, but for a list of further tokens. */
static void merge_old_special_tokens(const Files *files) {
    const char *key = NULL;
    json_t *token = NULL;
    json_object_foreach (files->old_special_tokens, key, token) {
        if (json_is_string(content_of(token)) && json_is_object(token)) {
            json_put(token, "special", json_true());
        }
        if (!json_is_array(token) || !json_object_get(files->config, key)) {
            json_put(files->config, key, json_incref(token));
        }
    }
}

/* ---- Added tokens, which the settings list by id ---- */

typedef struct {
    double id;
    size_t place;
    json_t *token; /* owned */
} Listed;

typedef ARRAY(Listed) Listing;

static void list_token(Listing *listing, double id, json_t *token) {
    ARRAY_PUSH(listing, (Listed){id, listing->count, token});
}

static int compare_listed(const void *a, const void *b) {
    const Listed *left = a;
    const Listed *right = b;
    if (left->id != right->id) {
        return left->id < right->id ? -1 : 1;
    }
    return left->place < right->place ? -1 : 1;
}

static void list_tokens(Listing *listing, const Files *files, const json_t *in_file,
                        const json_t *special) {
    json_t *by_id = json_object_get(files->config, "added_tokens_decoder");
    const char *key = NULL;
    json_t *value = NULL;
    if (by_id) {
        json_object_foreach (by_id, key, value) {
            list_token(listing, (double)strtol(key, NULL, 10), json_copy(value));
        }
        return;
    }
    json_object_foreach (files->old_added_tokens, key, value) {
        json_t *token = json_pack("{ss}", "content", key);
        json_put(token, "special", json_boolean(is_among(token, special)));
        list_token(listing, json_number_value(value), token);
    }
    for (size_t i = 0; i < json_array_size(in_file); i++) {
        value = json_array_get(in_file, i);
        list_token(listing, json_number_value(json_object_get(value, "id")), json_copy(value));
    }
}

/* In the order of their ids; of two with one id, the later. */
static void push_listed(json_t *list, Listing *listing) {
    if (listing->count > 1) {
        qsort(listing->items, listing->count, sizeof(Listed), compare_listed);
    }
    for (size_t i = 0; i < listing->count; i++) {
        if (i + 1 < listing->count && listing->items[i + 1].id == listing->items[i].id) {
            json_decref(listing->items[i].token);
        } else {
            json_push(list, listing->items[i].token);
        }
    }
    free(listing->items);
}

/* Every token in the order that Transformers adds it, some of them more than once. */
static json_t *gather_tokens(const Files *files, json_t *in_file, const TokenizerClass *chosen) {
    json_t *list = in_file && !chosen->rebuild ? json_copy(in_file) : json_array();
    size_t kept = json_array_size(list);
    json_t *with_roles = tokens_with_roles(files->config);
    json_t *special = all_special_tokens(files->config, with_roles);
    Listing listing = {0};
    list_tokens(&listing, files, in_file, special);
    push_listed(list, &listing);
    for (size_t i = 0; i < json_array_size(special); i++) {
        if (!is_among(json_array_get(special, i), list)) {
            push_token(list, json_array_get(special, i));
        }
    }
    for (size_t i = kept; i < json_array_size(list); i++) {
        json_t *token = json_array_get(list, i);
        if (json_is_object(token) && is_among(token, with_roles)) {
            json_put(token, "special", json_true());
        }
    }
    for (size_t i = 0; chosen->resets_special_tokens && i < json_array_size(special); i++) {
        push_token(list, content_of(json_array_get(special, i)));
    }
    json_decref(with_roles);
    json_decref(special);
    return list;
}

/* ---- The whole ---- */

static bool apply_files(const Files *files, json_t *root, AutoSettings *settings, Error *error) {
    json_t *config = files->config;
    const TokenizerClass *chosen = tokenizer_class_choose(config, files->model_config, root, error);
    bool fixes_regex = false;
    if (!chosen ||
        !setting_flag(config, "split_special_tokens", &settings->splits_special, error) ||
        !setting_flag(config, "fix_mistral_regex", &fixes_regex, error)) {
        return false;
    }
    const json_t *by_id = json_object_get(config, "added_tokens_decoder");
    json_t *in_file = json_member(root, "added_tokens");
    if ((by_id && !json_is_object(by_id)) || (in_file && !json_is_array(in_file))) {
        return FAIL(error,
                    "\"added_tokens\" must be a list, and \"added_tokens_decoder\" an object");
    }
    if (!by_id) {
        merge_old_special_tokens(files);
    }
    json_t *defaults = tokenizer_class_defaults(chosen);
    REQUIRE(json_object_update_missing(config, defaults) == 0);
    json_decref(defaults);
    settings->end_token = json_incref(content_of(json_member(config, "eos_token")));
    json_put(root, "added_tokens", gather_tokens(files, in_file, chosen));
    if (chosen->rebuild) {
        chosen->rebuild(root, config);
    }
    return !fixes_regex || tokenizer_fix_mistral_regex(root, files->model_config, error);
}

bool auto_tokenizer_apply(const char *directory, json_t *root, AutoSettings *settings,
                          Error *error) {
    Files files = {0};
    const struct {
        const char *name;
        json_t **content;
    } wanted[] = {{"tokenizer_config.json", &files.config},
                  {"config.json", &files.model_config},
                  {"special_tokens_map.json", &files.old_special_tokens},
                  {"added_tokens.json", &files.old_added_tokens}};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(wanted); i++) {
        *wanted[i].content = json_read_model_file(directory, wanted[i].name, false, error);
        ok = *wanted[i].content != NULL;
    }
    ok = ok && (apply_files(&files, root, settings, error) ||
                FAIL_WITHIN(error, "the tokenizer in %s", directory));
    for (size_t i = 0; i < COUNT_OF(wanted); i++) {
        json_decref(*wanted[i].content);
    }
    return ok;
}
