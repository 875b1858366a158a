/* Finds a model's templates and special tokens where Transformers finds them. */
#include <xxhash.h>

#include "chat_private.h"
#include "llmbatch/base/file.h"
#include "tokenizer/tokenizer_class.h"
#include "tokenizer/tokenizer_file.h"

/* A template's lines end the same however they were saved, so its hash does too. */
static uint64_t hash_source(Text source, uint64_t seed) {
    Buffer lines = {0};
    for (size_t at = 0; at < source.size; at++) {
        if (source.data[at] != '\n' || at == 0 || source.data[at - 1] != '\r') {
            buffer_append(&lines, source.data[at] == '\r' ? "\n" : &source.data[at], 1);
        }
    }
    Text text = buffer_text(&lines);
    bool ends_line = text.size > 0 && text.data[text.size - 1] == '\n';
    uint64_t hash = XXH3_64bits_withSeed(text.data, text.size - ends_line, seed);
    buffer_free(&lines);
    return hash;
}

static void compile(ChatTemplate *chat, NamedTemplate *named, const char *name, Text source) {
    Error error;
    named->name = string_copy(name);
    named->template = template_compile(source, &error);
    named->failure = named->template ? NULL : string_copy(error.message);
    chat->hash ^= hash_source(source, named == &chat->tool_use);
}

static bool load_file(ChatTemplate *chat, NamedTemplate *named, const char *path, Error *error) {
    Buffer source = {0};
    bool is_read = file_read_text(path, &source, error);
    if (is_read) {
        compile(chat, named, path_name(path), buffer_text(&source));
    }
    buffer_free(&source);
    return is_read;
}

static bool load_optional_file(ChatTemplate *chat, NamedTemplate *named, const char *directory,
                               const char *name, Error *error) {
    char *path = path_join(directory, name);
    bool exists = false;
    bool loaded = named->name || (path_check_exists(path, &exists, error) &&
                                  (!exists || load_file(chat, named, path, error)));
    free(path);
    return loaded;
}

static void compile_member(ChatTemplate *chat, NamedTemplate *named, const char *file,
                           const json_t *source) {
    if (json_is_string(source)) {
        char *name =
            string_format("%s's %s template", file, named == &chat->tool_use ? "tool_use" : "chat");
        compile(chat, named, name, json_text(source));
        free(name);
    }
}

/* "chat_template" is a string, an object of them by name, or a list of {name, template}. */
static const json_t *source_named(const json_t *templates, const char *name) {
    const json_t *source = json_object_get(templates, name);
    for (size_t i = 0; i < json_array_size(templates); i++) {
        const json_t *entry = json_array_get(templates, i);
        if (text_equal(json_text(json_object_get(entry, "name")), text_of(name))) {
            source = json_object_get(entry, "template");
        }
    }
    return source;
}

static void load_members(ChatTemplate *chat, const char *file, const json_t *config) {
    const json_t *templates = json_member(config, "chat_template");
    compile_member(chat, &chat->standard, file,
                   json_is_string(templates) ? templates : source_named(templates, "default"));
    compile_member(chat, &chat->tool_use, file, source_named(templates, "tool_use"));
    if (templates && !chat->standard.name) {
        chat->standard.name = string_copy(file);
        chat->standard.failure =
            string_copy("no chat template is named 'default': choose one with --chat-template");
    }
}

static bool has_template(const ChatTemplate *chat) {
    return chat->standard.name || chat->tool_use.name;
}

static bool load_own(ChatTemplate *chat, const char *directory, const json_t *config,
                     Error *error) {
    if (!load_optional_file(chat, &chat->standard, directory,
                            "additional_chat_templates/default.jinja", error) ||
        !load_optional_file(chat, &chat->standard, directory, "chat_template.jinja", error) ||
        !load_optional_file(chat, &chat->tool_use, directory,
                            "additional_chat_templates/tool_use.jinja", error)) {
        return false;
    }
    if (!has_template(chat)) {
        load_members(chat, "tokenizer_config.json", config);
    }
    if (!has_template(chat)) {
        json_t *processor = json_read_model_file(directory, "chat_template.json", false, error);
        if (!processor) {
            return false;
        }
        load_members(chat, "chat_template.json", processor);
        json_decref(processor);
    }
    return true;
}

static bool load_override(ChatTemplate *chat, const char *path, Error *error) {
    return load_file(chat, &chat->standard, path, error) &&
           (chat->standard.template || FAIL(error, "%s: %s", path, chat->standard.failure));
}

/* A token is a string, or an object with the string as its "content". */
static void collect_tokens(json_t *tokens, json_t *source, bool takes_any_name) {
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (source, name, value) {
        const char *suffix = strrchr(name, '_');
        if (!takes_any_name && (!suffix || strcmp(suffix, "_token") != 0)) {
            continue;
        }
        json_t *content = json_is_object(value) ? json_object_get(value, "content") : value;
        if (json_string_length(content) > 0) {
            json_put(tokens, name, json_incref(content));
        } else {
            json_object_del(tokens, name);
        }
    }
}

/* The tokens that the tokenizer's class has where the files name none. */
static bool collect_default_tokens(json_t *tokens, const char *directory, const json_t *config,
                                   Error *error) {
    json_t *model_config = json_read_model_file(directory, "config.json", false, error);
    if (!model_config) {
        return false;
    }
    Error refusal; /* the tokenizer's to report */
    const TokenizerClass *class = tokenizer_class_choose(config, model_config, NULL, &refusal);
    bool reads_file = false; /* it is large, and seldom has a say */
    bool ok = !tokenizer_class_may_be_misnamed(class) ||
              directory_has(directory, "tokenizer.json", &reads_file, error);
    if (ok && reads_file) {
        TokenizerFile file = {0};
        ok = tokenizer_file_read(&file, directory, error);
        class = tokenizer_class_choose(config, model_config, file.root, &refusal);
        tokenizer_file_free(&file);
    }
    json_t *defaults = class ? tokenizer_class_defaults(class) : NULL;
    collect_tokens(tokens, defaults, false);
    json_decref(defaults);
    json_decref(model_config);
    return ok;
}

static bool load_special_tokens(ChatTemplate *chat, const char *directory, json_t *config,
                                Error *error) {
    /* Only a config from before "added_tokens_decoder" yields to the older file. */
    json_t *older = json_object_get(config, "added_tokens_decoder")
                        ? json_object()
                        : json_read_model_file(directory, "special_tokens_map.json", false, error);
    if (!older) {
        return false;
    }
    json_t *sources[] = {config, older};
    for (size_t i = 0; i < COUNT_OF(sources); i++) {
        collect_tokens(chat->special_tokens, sources[i], false);
        collect_tokens(chat->special_tokens, json_member(sources[i], "extra_special_tokens"), true);
    }
    json_decref(older);
    Buffer listed = {0};
    json_write(&listed, chat->special_tokens, JSON_COMPACT | JSON_SORT_KEYS);
    chat->hash ^= XXH3_64bits_withSeed(listed.data, listed.size, 2);
    buffer_free(&listed);
    return true;
}

bool chat_template_load(const char *model_directory, const char *override_path, ChatTemplate **chat,
                        Error *error) {
    ChatTemplate *made = NEW(ChatTemplate);
    made->special_tokens = json_object();
    made->limits = TEMPLATE_LIMITS;
    json_t *config = json_read_model_file(model_directory, "tokenizer_config.json", false, error);
    bool loaded = config &&
                  collect_default_tokens(made->special_tokens, model_directory, config, error) &&
                  load_special_tokens(made, model_directory, config, error) &&
                  (override_path ? load_override(made, override_path, error)
                                 : load_own(made, model_directory, config, error));
    json_decref(config);
    if (!loaded || !has_template(made)) {
        chat_template_free(made);
        made = NULL;
    }
    *chat = made;
    return loaded;
}

static void free_named(NamedTemplate *named) {
    free(named->name);
    free(named->failure);
    template_free(named->template);
}

void chat_template_free(ChatTemplate *chat) {
    if (chat) {
        free_named(&chat->standard);
        free_named(&chat->tool_use);
        json_decref(chat->special_tokens);
        free(chat);
    }
}

uint64_t chat_template_hash(const ChatTemplate *chat) {
    return chat->hash;
}
