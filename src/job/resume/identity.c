#include "identity.h"

#include <inttypes.h>

#include "../after/forerunners.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/hash.h"
#include "llmbatch/job/sizing.h"
#include "revision.h"

static json_t *hash_as_text(uint64_t hash) {
    return json_sprintf("%016" PRIx64, hash);
}

static json_t *copy_or_null(const json_t *value) {
    return json_array_size(value) + json_object_size(value) > 0 ? json_deep_copy(value)
                                                                : json_null();
}

static json_t *describe_model(const Teacher *teacher, Error *error) {
    char *absolute = realpath(teacher->directory, NULL);
    if (!absolute) {
        error_set_errno(error, "cannot examine %s", teacher->directory);
        return NULL;
    }
    json_t *model = json_object();
    json_put(model, "path", json_string_lossy(text_of(absolute)));
    free(absolute);
    json_put(model, "architecture", json_string(teacher->config->architecture));
    json_put(model, "dummy", json_boolean(!teacher->checkpoint));
    json_put(model, "config", hash_as_text(json_hash(0, teacher->config->source)));
    json_put(model, "weights",
             teacher->checkpoint ? hash_as_text(checkpoint_hash(teacher->checkpoint))
                                 : json_null());
    if (teacher->adapter) { /* absent otherwise, or older job_ids would change */
        json_put(model, "adapter", hash_as_text(adapter_hash(teacher->adapter)));
    }
    if (teacher->config->rounds_embedding_scale) {
        json_put(model, ROUNDS_EMBEDDING_SCALE, json_true());
    }
    return model;
}

static json_t *describe_tokenizer(const Teacher *teacher, Error *error) {
    static const char *const names[] = {"tokenizer.json", "tokenizer_config.json",
                                        "special_tokens_map.json", "added_tokens.json"};
    if (!teacher->tokenizer) {
        return json_null();
    }
    uint64_t hash = 0;
    Buffer content = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT_OF(names); i++) {
        char *path = path_join(teacher->tokenizer_directory, names[i]);
        bool exists = false;
        ok = path_check_exists(path, &exists, error);
        if (exists) {
            ok = file_read_text(path, &content, error);
            hash = hash_more(hash, buffer_text(&content));
        }
        free(path);
    }
    buffer_free(&content);
    if (!ok) {
        return NULL;
    }
    json_t *tokenizer = json_object();
    json_put(tokenizer, "files", hash_as_text(hash));
    json_put(tokenizer, "size", json_integer(tokenizer_size(teacher->tokenizer)));
    json_put(tokenizer, "vocabulary", hash_as_text(tokenizer_vocabulary_hash(teacher->tokenizer)));
    json_put(tokenizer, "chat_template",
             teacher->chat ? hash_as_text(chat_template_hash(teacher->chat)) : json_null());
    return tokenizer;
}

/* Each is absent while it is off, or older job_ids would change. */
static void describe_splitting(const Options *options, json_t *settings) {
    if (options->split_long) {
        json_put(settings, "split-long", json_true());
        json_put(settings, "split-overlap", json_integer(options->split_overlap));
    }
    if (options->split_packed) {
        json_put(settings, "split-packed", json_true());
    }
    if (options->preference) {
        json_put(settings, "preference", json_true());
    }
}

/* Likewise. */
static void describe_steering(const Options *options, json_t *settings) {
    const GenerationSettings *generation = &options->generation;
    if (generation->presence_penalty != 0) {
        json_put(settings, "presence-penalty", json_real(generation->presence_penalty));
    }
    if (generation->frequency_penalty != 0) {
        json_put(settings, "frequency-penalty", json_real(generation->frequency_penalty));
    }
    if (generation->repetition_penalty != 1) {
        json_put(settings, "repetition-penalty", json_real(generation->repetition_penalty));
    }
    if (generation->min_tokens > 0) {
        json_put(settings, "min-tokens", json_integer(generation->min_tokens));
    }
    if (generation->thinking_budget != NO_THINKING_BUDGET) {
        json_put(settings, "thinking-token-budget", json_integer(generation->thinking_budget));
    }
    if (json_object_size(options->reasoning_config) > 0) {
        json_put(settings, "reasoning-config", json_deep_copy(options->reasoning_config));
    }
}

/* The keys are the options' names. */
static json_t *describe_settings(const Teacher *teacher, const Options *options,
                                 const TargetFormat *format) {
    static const char *const tasks[] = {"auto", "score", "generate"};
    const GenerationSettings *generation = &options->generation;
    json_t *stop_tokens = json_array();
    for (size_t i = 0; i < teacher->stop_tokens.count; i++) {
        /* The tokenizer's hash covers its own, which earlier folders do not list. */
        if (teacher->stop_tokens.items[i] != teacher->tokenizer_stop) {
            json_push(stop_tokens, json_integer(teacher->stop_tokens.items[i]));
        }
    }
    json_t *settings = json_object();
    json_put(settings, "logprobs",
             format->top_count > 0 ? json_integer(format->top_count) : json_string("all"));
    json_put(settings, "store", json_string(number_type_name(format->stored_type)));
    json_put(settings, "mass", json_real(format->mass));
    json_put(settings, "draws", json_integer(format->draw_count));
    json_put(settings, "kd-temperatures", manifest_temperatures(format));
    if (format->query_count > 0) { /* absent otherwise, or older job_ids would change */
        json_put(settings, "query-ids", json_integer(format->query_count));
    }
    json_put(settings, "dtype", json_string(number_type_name(teacher->gpu_type)));
    json_put(settings, "quantization",
             teacher->config->has_fp8_weights ? json_string("fp8") : json_null());
    if (teacher->config->has_fp8_cache) { /* absent otherwise, or older job_ids would change */
        json_put(settings, "kv-cache-dtype", json_string("fp8"));
    }
    json_put(settings, "task", json_string(tasks[options->task]));
    json_put(settings, "targets",
             json_string(options->targets == TARGETS_ALL ? "all" : "response"));
    json_put(settings, "chat", json_boolean(options->chat));
    json_put(settings, "regenerate", json_boolean(options->regenerate));
    json_put(settings, "chat-template-kwargs", copy_or_null(options->chat_template_kwargs));
    json_put(settings, "field", copy_or_null(options->fields));
    json_put(settings, "max-model-len", json_integer(teacher->max_length));
    json_put(settings, "truncate", json_boolean(options->truncate));
    describe_splitting(options, settings);
    json_put(settings, "limit", options->limit > 0 ? json_integer(options->limit) : json_null());
    json_put(settings, "max-tokens", json_integer(generation->max_tokens));
    json_put(settings, "temperature", json_real(generation->temperature));
    json_put(settings, "top-p", json_real(generation->top_p));
    json_put(settings, "top-k", json_integer(generation->top_k));
    json_put(settings, "min-p", json_real(generation->min_p));
    describe_steering(options, settings);
    json_put(settings, "seed", json_integer(generation->seed));
    json_put(settings, "n", json_integer(generation->completions));
    json_put(settings, "stop", copy_or_null(generation->stop));
    json_put(settings, "ignore-eos", json_boolean(options->ignore_eos));
    json_put(settings, "stop-token-ids", stop_tokens);
    return settings;
}

static bool describe_forerunners(const Teacher *teacher, const Options *options, Manifest *manifest,
                                 Error *error) {
    Forerunners folders;
    bool ok = forerunners_open(options, teacher, &folders, error);
    if (ok) {
        forerunners_describe(&folders, manifest);
    }
    for (size_t i = 0; i < folders.count; i++) {
        if (!json_member(folders.items[i].manifest->model, ROUNDS_EMBEDDING_SCALE)) {
            (void)json_object_del(manifest->model, ROUNDS_EMBEDDING_SCALE); /* it may be absent */
        }
    }
    forerunners_free(&folders);
    return ok;
}

Manifest *identity_describe(const Teacher *teacher, const Options *options, Error *error) {
    json_t *tokenizer = describe_tokenizer(teacher, error);
    json_t *model = tokenizer ? describe_model(teacher, error) : NULL;
    if (!model) {
        json_decref(tokenizer);
        return NULL;
    }
    Manifest *manifest = NEW(Manifest);
    manifest->format = sizing_target_format(teacher, options);
    manifest->model = model;
    manifest->tokenizer = tokenizer;
    manifest->input_revision = INPUT_REVISION;
    manifest->settings = describe_settings(teacher, options, &manifest->format);
    if (options->after && !describe_forerunners(teacher, options, manifest, error)) {
        manifest_free(manifest);
        return NULL;
    }
    return manifest;
}

void identity_seal(Manifest *manifest) {
    STRING_STORE(manifest->job_id, manifest_derive_job_id(manifest).text);
}

static bool same_member(const json_t *ours, const json_t *theirs, const char *key) {
    const json_t *a = json_member(ours, key);
    const json_t *b = json_member(theirs, key);
    return a && b ? json_equal(a, b) : a == b;
}

static void begin_difference(Buffer *differences) {
    buffer_printf(differences, "%s", differences->size > 0 ? "; " : "");
}

static void write_setting(Buffer *text, const json_t *value) {
    if (!value || json_is_boolean(value)) {
        buffer_printf(text, "%s", json_is_true(value) ? "on" : "off");
    } else {
        json_write(text, value, JSON_REAL_PRECISION(15));
    }
}

/* Absent is the same as null, so a later version's setting matches while it is off. */
static void compare_settings(const json_t *ours, const json_t *theirs, Buffer *differences) {
    json_t *both = json_deep_copy(ours);
    json_t *others = json_deep_copy(theirs);
    REQUIRE(json_object_update_missing(both, others) == 0);
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (both, key, value) {
        if (!same_member(ours, theirs, key)) {
            begin_difference(differences);
            buffer_printf(differences, "-%s%s is ", key[1] ? "-" : "", key);
            write_setting(differences, json_member(ours, key));
            buffer_printf(differences, " and was ");
            write_setting(differences, json_member(theirs, key));
        }
    }
    json_decref(both);
    json_decref(others);
}

void identity_list_other_settings(const Manifest *ours, const Manifest *old, Buffer *differences) {
    static const char *const growing[] = {"after", "limit", "n", "max-tokens", "max-model-len"};
    json_t *settings[] = {json_deep_copy(ours->settings), json_deep_copy(old->settings)};
    for (size_t i = 0; i < COUNT_OF(growing); i++) {
        (void)json_object_del(settings[0], growing[i]); /* it may be absent */
        (void)json_object_del(settings[1], growing[i]);
    }
    compare_settings(settings[0], settings[1], differences);
    json_decref(settings[0]);
    json_decref(settings[1]);
}

static void compare_inputs(const json_t *ours, const json_t *theirs, Buffer *differences) {
    if (json_array_size(ours) != json_array_size(theirs)) {
        buffer_printf(differences, "there are %zu inputs and were %zu", json_array_size(ours),
                      json_array_size(theirs));
        return;
    }
    for (size_t i = 0; i < json_array_size(ours) && differences->size == 0; i++) {
        const json_t *input = json_array_get(ours, i);
        const json_t *known = json_array_get(theirs, i);
        if (!same_member(input, known, "hash") || !same_member(input, known, "records")) {
            buffer_printf(differences,
                          "the content of the input %s (%" JSON_INTEGER_FORMAT " records) is not "
                          "what %s held (%" JSON_INTEGER_FORMAT ")",
                          json_text(json_member(input, "path")).data,
                          json_integer_value(json_member(input, "records")),
                          json_text(json_member(known, "path")).data,
                          json_integer_value(json_member(known, "records")));
        }
    }
}

bool identity_matches(const Manifest *ours, const Manifest *theirs, Error *difference) {
    const struct {
        const json_t *ours, *theirs;
        const char *key, *subject;
    } hashes[] = {
        {ours->model, theirs->model, "config", "config.json differs"},
        {ours->model, theirs->model, "weights", "weights differ"},
        {ours->model, theirs->model, "adapter", "LoRA adapter differs"},
        {ours->tokenizer, theirs->tokenizer, "files", "tokenizer differs"},
        {ours->tokenizer, theirs->tokenizer, "chat_template", "chat template differs"},
    };
    Buffer differences = {0};
    if (ours->inputs) {
        compare_inputs(ours->inputs, theirs->inputs, &differences);
    }
    for (size_t i = 0; i < COUNT_OF(hashes); i++) {
        if (!same_member(hashes[i].ours, hashes[i].theirs, hashes[i].key)) {
            begin_difference(&differences);
            buffer_printf(&differences, "the model's %s", hashes[i].subject);
        }
    }
    compare_settings(ours->settings, theirs->settings, &differences);
    if (differences.size == 0 && ours->format.vocab_size != theirs->format.vocab_size) {
        buffer_printf(&differences, "the model's vocab_size is %d, and its manifest says %d",
                      ours->format.vocab_size, theirs->format.vocab_size);
    }
    bool same = differences.size == 0 || FAIL(difference, "%s", differences.data);
    buffer_free(&differences);
    return same;
}
