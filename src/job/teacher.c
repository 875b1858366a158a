#include "llmbatch/job/teacher.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "input_match.h"
#include "llmbatch/base/file.h"
#include "llmbatch/base/log.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/model/model.h"
#include "llmbatch/store/manifest.h"
#include "think_marks.h"

/* Stands in for the model's length where there is no config to give one. */
enum { ANY_LENGTH = 1 << 29 };

bool teacher_check_adapter(const Teacher *teacher, Error *error) {
    return !teacher->skips_adapter ||
           FAIL(error,
                "%s holds a LoRA adapter (" ADAPTER_CONFIG "), which the output folder was begun "
                "without. To apply it, give a new output folder; or, if the weights there are the "
                "ones to run, move the adapter's files out",
                teacher->directory);
}

static bool refuse_lone_adapter(const char *directory, Error *error) {
    json_t *settings = json_read_model_file(directory, ADAPTER_CONFIG, true, error);
    if (settings) {
        Text base = json_text(json_member(settings, "base_model_name_or_path"));
        error_set(error, "%s holds only a LoRA adapter; give --model %s --lora %s", directory,
                  base.size > 0 ? base.data : "BASE", directory);
    }
    json_decref(settings);
    return false;
}

static bool is_same_folder(const char *path, const char *other) {
    struct stat a;
    struct stat b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && a.st_dev == b.st_dev &&
           a.st_ino == b.st_ino;
}

/* Transformers applies an adapter that lies in the model's folder. Version 0.1.0 did not, and its
 * folders go on without. */
static bool take_own_adapter(Teacher *teacher, const Options *options, Error *error) {
    bool has_config = false;
    if (!directory_has(teacher->directory, "config.json", &has_config, error)) {
        return false;
    }
    if (!has_config) {
        return refuse_lone_adapter(teacher->directory, error);
    }
    if (options->lora) {
        return is_same_folder(options->lora, teacher->directory) ||
               FAIL(error,
                    "%s holds a LoRA adapter (" ADAPTER_CONFIG "), and --lora names another. Only "
                    "one can be applied: drop --lora, or move that adapter's files out",
                    teacher->directory);
    }
    Manifest *manifest = NULL;
    if (options->output && !manifest_read(options->output, &manifest, error)) {
        return false;
    }
    teacher->skips_adapter = manifest && manifest->input_revision == 0;
    teacher->adapter_directory = teacher->skips_adapter ? NULL : teacher->directory;
    manifest_free(manifest);
    return true;
}

static bool choose_adapter(Teacher *teacher, const Options *options, TeacherNeed need,
                           Error *error) {
    if (need == NEED_TOKENIZER) {
        return true;
    }
    if (options->load_format == LOAD_DUMMY) {
        return !options->lora ||
               FAIL(error,
                    "--lora needs the model's weights, which --load-format dummy leaves out");
    }
    teacher->adapter_directory = options->lora;
    bool has_own = false;
    return directory_has(teacher->directory, ADAPTER_CONFIG, &has_own, error) &&
           (!has_own || take_own_adapter(teacher, options, error));
}

static bool load_adapter(Teacher *teacher, Error *error) {
    if (teacher->adapter_directory) {
        teacher->adapter =
            adapter_open(teacher->adapter_directory, teacher->config, teacher->checkpoint, error);
    }
    return teacher->adapter || !teacher->adapter_directory;
}

static bool load_config(Teacher *teacher, TeacherNeed need, Error *error) {
    teacher->config = model_config_load(teacher->directory, error);
    /* A tokenizer does without a config that is absent or not understood. */
    return teacher->config ||
           (need == NEED_TOKENIZER && (error->system_code == 0 || error->system_code == ENOENT));
}

/* Trainers save the tokenizer beside an adapter, often with another template or end token. */
static bool choose_tokenizer(Teacher *teacher, const char *lora, Error *error) {
    bool has_tokenizer = false;
    bool has_settings = false;
    if (lora && (!directory_has(lora, "tokenizer.json", &has_tokenizer, error) ||
                 !directory_has(lora, "tokenizer_config.json", &has_settings, error))) {
        return false;
    }
    teacher->tokenizer_directory = has_tokenizer ? lora : teacher->directory;
    if (has_tokenizer && launch_is_first_task()) {
        log_info("tokenizer: the one beside the adapter, in %s", lora);
    } else if (has_settings && launch_is_first_task()) {
        log_warning("%s has a tokenizer_config.json but no tokenizer.json, so the model's "
                    "tokenizer and its settings are used",
                    lora);
    }
    return true;
}

/* The first there is of --chat-template, the adapter's and the model's. */
static bool load_chat_template(Teacher *teacher, const Options *options, Error *error) {
    static const char name[] = "chat_template.jinja";
    const char *directory = teacher->tokenizer_directory;
    bool is_beside_adapter = false;
    if (options->lora && !options->chat_template &&
        !directory_has(options->lora, name, &is_beside_adapter, error)) {
        return false;
    }
    char *lone =
        is_beside_adapter && directory != options->lora ? path_join(options->lora, name) : NULL;
    bool ok =
        chat_template_load(directory, lone ? lone : options->chat_template, &teacher->chat, error);
    free(lone);
    return ok && (teacher->chat || directory == teacher->directory ||
                  chat_template_load(teacher->directory, NULL, &teacher->chat, error));
}

static bool load_text(Teacher *teacher, const Options *options, TeacherNeed need, Error *error) {
    if (!choose_tokenizer(teacher, options->lora, error)) {
        return false;
    }
    teacher->tokenizer = tokenizer_load(teacher->tokenizer_directory, error);
    if (teacher->tokenizer) {
        return load_chat_template(teacher, options, error);
    }
    bool has_file = true;
    bool can_do_without =
        (error->system_code == 0 || error->system_code == ENOENT) &&
        directory_has(teacher->tokenizer_directory, "tokenizer.json", &has_file, error) &&
        !has_file && need != NEED_TOKENIZER && !options->generation.stop;
    if (can_do_without && options->load_format != LOAD_DUMMY && launch_is_first_task()) {
        log_warning("only rows of token ids can be used: %s", error->message);
    }
    return can_do_without;
}

static bool load_checkpoint(Teacher *teacher, const Options *options, TeacherNeed need,
                            Error *error) {
    bool is_wanted = options->load_format != LOAD_DUMMY && need != NEED_TOKENIZER;
    if (is_wanted && need == NEED_CONFIG &&
        !checkpoint_exists(teacher->directory, &is_wanted, error)) {
        return false;
    }
    if (!is_wanted) {
        return true;
    }
    teacher->checkpoint = checkpoint_open(teacher->directory, error);
    return teacher->checkpoint &&
           (model_match_checkpoint(teacher->config, teacher->checkpoint, error) ||
            FAIL_WITHIN(error, "%s", teacher->directory));
}

static bool settle_sizes(Teacher *teacher, const Options *options, Error *error) {
    const ModelConfig *config = teacher->config;
    teacher->vocab_size = config ? config->vocab_size : tokenizer_size(teacher->tokenizer);
    teacher->max_length = config ? config->max_length : ANY_LENGTH;
    if (options->max_model_len > teacher->max_length) {
        return FAIL(error, "--max-model-len %" PRId64 " is more than the model's %d positions",
                    options->max_model_len, teacher->max_length);
    }
    if (options->max_model_len > 0) {
        teacher->max_length = (int32_t)options->max_model_len;
    }
    bool suits_half = config && config->weight_type == TYPE_FLOAT16 && !config->overflows_float16;
    bool half = options->dtype == DTYPE_AUTO ? suits_half : options->dtype == DTYPE_FLOAT16;
    teacher->gpu_type = half ? TYPE_FLOAT16 : TYPE_BFLOAT16;
    return true;
}

/* Returns whether the id is new. */
static bool insert_sorted(TokenList *list, int32_t id) {
    size_t at = 0;
    while (at < list->count && list->items[at] < id) {
        at++;
    }
    bool is_new = at == list->count || list->items[at] != id;
    if (is_new) {
        ARRAY_PUSH(list, id);
        memmove(list->items + at + 1, list->items + at, (list->count - 1 - at) * sizeof id);
        list->items[at] = id;
    }
    return is_new;
}

static bool settle_stop_tokens(Teacher *teacher, const Options *options, Error *error) {
    const ModelConfig *config = teacher->config;
    teacher->ignores_end_tokens = options->ignore_eos;
    for (size_t i = 0; config && i < config->end_tokens.count; i++) {
        insert_sorted(&teacher->end_tokens, config->end_tokens.items[i]);
        if (!options->ignore_eos) {
            insert_sorted(&teacher->stop_tokens, config->end_tokens.items[i]);
        }
    }
    for (size_t i = 0; i < json_array_size(options->stop_token_ids); i++) {
        int64_t id = 0;
        if (!json_whole_number(json_array_get(options->stop_token_ids, i), 0,
                               teacher->vocab_size - 1, &id)) {
            return FAIL(error, "--stop-token-ids must be below the vocabulary's size, %d",
                        teacher->vocab_size);
        }
        insert_sorted(&teacher->stop_tokens, (int32_t)id);
    }
    /* A model tuned for chat often keeps the base model's config, so vLLM stops here too. */
    int32_t end = teacher->tokenizer ? tokenizer_end_token(teacher->tokenizer) : -1;
    bool has_end = end >= 0 && end < teacher->vocab_size;
    if (has_end) {
        insert_sorted(&teacher->end_tokens, end);
    }
    bool is_wanted = has_end && !options->ignore_eos;
    teacher->tokenizer_stop = is_wanted && insert_sorted(&teacher->stop_tokens, end) ? end : -1;
    return true;
}

Teacher *teacher_load(const Options *options, TeacherNeed need, Error *error) {
    Teacher *teacher = NEW(Teacher);
    teacher->directory = teacher_locate(options->model, error);
    if (!teacher->directory || !choose_adapter(teacher, options, need, error) ||
        !load_config(teacher, need, error) || !load_checkpoint(teacher, options, need, error) ||
        !load_adapter(teacher, error) || !load_text(teacher, options, need, error) ||
        !settle_sizes(teacher, options, error) || !settle_stop_tokens(teacher, options, error) ||
        !think_marks_load(teacher, options, error) ||
        !input_folders_match(teacher, options, error)) {
        teacher_free(teacher);
        return NULL;
    }
    if (teacher->config && options->quantization == QUANTIZATION_FP8) {
        model_config_quantize(teacher->config);
    }
    if (teacher->config && options->kv_cache_dtype == KV_CACHE_FP8 &&
        !model_config_quantize_cache(teacher->config, error)) {
        teacher_free(teacher);
        return NULL;
    }
    return teacher;
}

void teacher_free(Teacher *teacher) {
    if (teacher) {
        free(teacher->directory);
        model_config_free(teacher->config);
        tokenizer_free(teacher->tokenizer);
        chat_template_free(teacher->chat);
        adapter_close(teacher->adapter);
        checkpoint_close(teacher->checkpoint);
        free(teacher->stop_tokens.items);
        free(teacher->end_tokens.items);
        think_marks_free(teacher->think_marks);
        free(teacher);
    }
}

ExampleRules teacher_rules(const Teacher *teacher, const Options *options, time_t date) {
    ExampleRules rules = {
        .tokenizer = teacher->tokenizer,
        .chat = teacher->chat,
        .chat_variables = options->chat_template_kwargs,
        .fields = options->fields,
        .task = (Task)options->task,
        .target_all = options->targets == TARGETS_ALL,
        .prompts_are_chat = options->chat,
        .regenerate = options->regenerate,
        .truncate = options->truncate,
        .split_long = options->split_long,
        .split_packed = options->split_packed,
        .preference = options->preference,
        .split_overlap = (int32_t)options->split_overlap,
        .query_count = (int32_t)options->query_ids,
        .has_think_marks = teacher->think_marks != NULL,
        .vocab_size = teacher->vocab_size,
        .max_length = teacher->max_length,
        .generation = options->generation,
    };
    /* In UTC, so that a resume from a shell with another time zone renders the same text. */
    REQUIRE(gmtime_r(&date, &rules.date));
    return rules;
}
