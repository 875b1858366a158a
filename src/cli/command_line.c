#include "command_line.h"

#include <ctype.h>
#include <getopt.h>
#include <unistd.h>

#include "llmbatch/base/log.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/job/teacher.h"
#include "llmbatch/replica/gpu_speeds.h"

#define PREFIX "LLMBATCH_"

enum { KEY_HELP = 'h', KEY_VERSION = 256, KEY_FIRST_OPTION };

typedef struct {
    const Option *option;
    const char *text;
} Flag;

typedef ARRAY(Flag) FlagList;

/* Without regard to case, and with _ for -. */
static bool spells(const char *name, Text text) {
    bool same = name && strlen(name) == text.size;
    for (size_t i = 0; same && i < text.size; i++) {
        same = name[i] == (text.data[i] == '_' ? '-' : tolower((unsigned char)text.data[i]));
    }
    return same;
}

static const Option *find_option(Text name) {
    for (const Option *option = option_table; option->name; option++) {
        if (spells(option->name, name) || spells(option->alias, name)) {
            return option;
        }
    }
    return NULL;
}

static const char *dashes(const Option *option) {
    return option->name[1] ? "--" : "-";
}

static struct option *list_long_options(void) {
    ARRAY(struct option) list = {0};
    ARRAY_PUSH(&list, (struct option){"help", no_argument, NULL, KEY_HELP});
    ARRAY_PUSH(&list, (struct option){"version", no_argument, NULL, KEY_VERSION});
    for (const Option *option = option_table; option->name; option++) {
        struct option entry = {option->name,
                               option->kind == VALUE_SWITCH ? optional_argument : required_argument,
                               NULL, KEY_FIRST_OPTION + (int)(option - option_table)};
        ARRAY_PUSH(&list, entry);
        if (option->alias && option->alias[1]) {
            entry.name = option->alias;
            ARRAY_PUSH(&list, entry);
        }
    }
    ARRAY_PUSH(&list, (struct option){0});
    return list.items;
}

static Text flag_name(const char *word) {
    word += strspn(word, "-");
    return (Text){word, strcspn(word, "=")};
}

static bool refuse_flag(const char *word, int key, Error *error) {
    const Option *meant = find_option(flag_name(word));
    if (key == ':') {
        return FAIL(error, "%s needs a value", word);
    }
    int length = (int)strcspn(word, "=: "); /* the value may be a key */
    if (word[length] == ':' || word[length] == ' ') {
        return FAIL(error, "the value of %.*s must follow '=', or be the next word", length, word);
    }
    return meant ? FAIL(error, "unknown option %.*s; it is spelt %s%s", length, word, dashes(meant),
                        meant->name)
                 : FAIL(error, "unknown option %.*s; see `llmbatch --help`", length, word);
}

/* After an empty shell variable. The key would be logged as a port, a path or a model's name. */
static bool has_taken_the_key(const char *last_word) {
    return optarg == last_word && optarg[0] == '-' && spells("api-key", flag_name(optarg));
}

/* Collects the flags, and moves the other words to the front of argv + 1. */
static bool read_flags(int argc, char **argv, CommandLine *line, FlagList *flags, int *word_count,
                       Error *error) {
    struct option *long_options = list_long_options();
    bool ok = true;
    for (int key = 0; ok && key != -1;) {
        const char *word = argv[optind];
        int index = -1;
        key = getopt_long(argc, argv, "-:ho:n:", long_options, &index);
        char letter = (char)key;
        /* An abbreviation would stop working when a later release adds an option. */
        if (key == '?' || key == ':' ||
            (index >= 0 && !text_equal(flag_name(word), text_of(long_options[index].name)))) {
            ok = refuse_flag(word, key, error);
        } else if (has_taken_the_key(argv[optind - 1])) {
            ok = refuse_flag(word, ':', error);
        } else if (key == 1) {
            argv[++*word_count] = optarg;
        } else if (key == KEY_HELP) {
            line->wants_help = true;
        } else if (key == KEY_VERSION) {
            line->wants_version = true;
        } else if (key != -1) {
            ARRAY_PUSH(flags, (Flag){key >= KEY_FIRST_OPTION ? &option_table[key - KEY_FIRST_OPTION]
                                                             : find_option((Text){&letter, 1}),
                                     optarg ? optarg : "true"});
        }
    }
    while (ok && optind < argc) {
        argv[++*word_count] = argv[optind++];
    }
    free(long_options);
    return ok;
}

/* An option is set from one source only, so that lists replace each other too. */
typedef struct {
    Options *options;
    unsigned command;
    bool *is_settled; /* for each row of the table */
} Settings;

static bool is_open(const Settings *settings, const Option *option) {
    return !settings->is_settled[option - option_table] &&
           option_applies(option, settings->command);
}

static bool takes_paths(const Option *option) {
    return option->kind == VALUE_PATH || option->kind == VALUE_PATHS;
}

/* Nodes may differ in their paths and their CPUs, and in nothing else but the words that only rank
 * 0 reads. */
static void note_common(Options *options, const Option *option, Text text, bool adds) {
    if (!takes_paths(option) && option->kind != VALUE_WORD &&
        option->offset != offsetof(Options, threads)) {
        const char *before = json_text(json_object_get(options->common, option->name)).data;
        char *all = string_format("%s%s%s", adds ? before : "", adds ? " " : "", text.data);
        json_put(options->common, option->name, json_string_lossy(text_of(all)));
        free(all);
    }
}

static bool set(Settings *settings, const Option *option, Text text, Text source, Error *error) {
    bool *is_settled = &settings->is_settled[option - option_table];
    note_common(settings->options, option, text, *is_settled && option->kind >= VALUE_TEXTS);
    *is_settled = true;
    Error expected;
    return option_set(option, text, settings->options, &expected) ||
           FAIL(error, "%.*s must be %s, not '%s'", (int)source.size, source.data, expected.message,
                text.data);
}

static bool apply_flags(Settings *settings, const FlagList *flags, const Command *command,
                        Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < flags->count; i++) {
        const Option *option = flags->items[i].option;
        char *flag = string_format("%s%s", dashes(option), option->name);
        ok = option_applies(option, settings->command)
                 ? set(settings, option, text_of(flags->items[i].text), text_of(flag), error)
                 : FAIL(error, "%s is not an option of `llmbatch%s%s`", flag,
                        *command->name ? " " : "", command->name);
        free(flag);
    }
    return ok;
}

static bool apply_environment(Settings *settings, Error *error) {
    for (char **entry = environ; *entry; entry++) {
        Text variable = {*entry, strcspn(*entry, "=")};
        if (!text_starts_with(variable, text_of(PREFIX)) || !variable.data[variable.size]) {
            continue;
        }
        const Option *option =
            find_option((Text){variable.data + strlen(PREFIX), variable.size - strlen(PREFIX)});
        Text value = text_of(variable.data + variable.size + 1);
        if (!option && launch_is_first_task()) {
            log_warning("%.*s is not an option, and is ignored", (int)variable.size, variable.data);
        } else if (option && value.size > 0 && is_open(settings, option) &&
                   !set(settings, option, value, variable, error)) {
            return false;
        }
    }
    return true;
}

/* A value in the file is what would follow the flag; a list or an object of them repeats it. */
static bool apply_json(Settings *settings, const Option *option, json_t *value, const char *key,
                       Error *error) {
    Buffer text = {0};
    bool ok = true;
    if (option->kind == VALUE_FIELDS && json_is_object(value)) {
        const char *field = NULL;
        json_t *name = NULL;
        json_object_foreach (value, field, name) {
            buffer_truncate(&text, 0);
            buffer_printf(&text, "%s=%s", field, json_text(name).data);
            ok = ok && set(settings, option, buffer_text(&text), text_of(key), error);
        }
    } else if (option->kind >= VALUE_TEXTS && json_is_array(value)) {
        for (size_t i = 0; ok && i < json_array_size(value); i++) {
            ok = apply_json(settings, option, json_array_get(value, i), key, error);
        }
    } else if (json_is_string(value)) {
        ok = set(settings, option, json_text(value), text_of(key), error);
    } else if (takes_paths(option) || option->kind == VALUE_WORD || option->kind == VALUE_TEXTS) {
        ok = FAIL(error, "%s must be a string", key);
    } else {
        int64_t whole = 0;
        if (json_whole_number(value, INT64_MIN, INT64_MAX, &whole)) {
            buffer_printf(&text, "%jd", (intmax_t)whole);
        } else {
            json_write(&text, value, 0);
        }
        ok = set(settings, option, buffer_text(&text), text_of(key), error);
    }
    buffer_free(&text);
    return ok;
}

/* jansson quotes the token at which it stopped, and a server's file may hold its key. */
static json_t *read_config(const Settings *settings, const char *path, Error *error) {
    json_t *config = json_read_object(path, JSON_REJECT_DUPLICATES, error);
    char *syntax = config ? NULL : strstr(error->message, "not valid JSON");
    char *quote = syntax ? strstr(syntax, " near '") : NULL;
    if (quote && option_applies(find_option(text_of("api-key")), settings->command)) {
        *quote = '\0';
    }
    return config;
}

static bool apply_config(Settings *settings, Error *error) {
    const char *path = settings->options->config;
    json_t *config = path ? read_config(settings, path, error) : json_object();
    bool ok = config != NULL;
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (config, key, value) {
        const Option *option = find_option(flag_name(key));
        if (ok && (!option || option->offset == offsetof(Options, config))) {
            ok = FAIL(error, "%s: '%s' is not an option; see `llmbatch --help`", path, key);
        } else if (ok && !json_is_null(value) && is_open(settings, option)) {
            ok = apply_json(settings, option, value, key, error) || FAIL_WITHIN(error, "%s", path);
        }
    }
    json_decref(config);
    return ok;
}

/* The keys that vLLM reads there, and the two other penalties. */
static bool apply_generation_config(Settings *settings, Error *error) {
    static const char *const keys[][2] = {
        {"temperature", "temperature"},
        {"top_k", "top-k"},
        {"top_p", "top-p"},
        {"min_p", "min-p"},
        {"repetition_penalty", "repetition-penalty"},
        {"presence_penalty", "presence-penalty"},
        {"frequency_penalty", "frequency-penalty"},
        {"max_new_tokens", "max-tokens"},
    };
    const Options *options = settings->options;
    if (options->generation_config == GENERATION_CONFIG_NONE || !options->model) {
        return true;
    }
    char *directory = teacher_locate(options->model, error);
    json_t *config =
        directory ? json_read_model_file(directory, "generation_config.json", true, error) : NULL;
    bool ok = config || FAIL_WITHIN(error, "--generation-config");
    for (size_t i = 0; ok && i < COUNT_OF(keys); i++) {
        const Option *option = find_option(text_of(keys[i][1]));
        json_t *value = json_member(config, keys[i][0]);
        if (value && is_open(settings, option)) {
            ok = apply_json(settings, option, value, keys[i][0], error) ||
                 FAIL_WITHIN(error, "%s/generation_config.json", directory);
        }
    }
    json_decref(config);
    free(directory);
    return ok;
}

static bool check_together(const Options *options, Error *error) {
    if (options->generation.min_tokens > options->generation.max_tokens) {
        return FAIL(error, "--min-tokens must not be above --max-tokens, %s",
                    readable_count(options->generation.max_tokens).text);
    }
    return options->logprobs > 0 || options->mass == 1 ||
           FAIL(error, "--mass cuts the best K entries, so it needs --logprobs K, not 'all'");
}

static void fill_in(double *value, double usual) {
    *value = *value > 0 ? *value : usual;
}

static void fill_in_from_gpu_type(Options *options) {
    const GpuType *type = &gpu_types[options->gpu_type];
    fill_in(&options->gpu_memory, type->gibibytes);
    fill_in(&options->gpu_tflops, type->speeds.flops / 1e12);
    fill_in(&options->gpu_bandwidth, type->speeds.memory / 1e9);
    fill_in(&options->link_speed, type->speeds.link / 1e9);
    fill_in(&options->network_speed, type->speeds.network / 1e9);
}

static bool apply_sources(CommandLine *line, const FlagList *flags, Error *error) {
    size_t count = 0;
    line->options.common = json_object();
    for (const Option *option = option_table; option->name; option++, count++) {
        const char *fallback = option->kind == VALUE_SWITCH ? "false" : option->fallback;
        note_common(&line->options, option, text_of(fallback ? fallback : "not given"), false);
        REQUIRE(!fallback || option_set(option, text_of(fallback), &line->options, error));
    }
    line->options.record = -1;
    line->options.swap_space = -1;
    Settings settings = {&line->options, line->command->id, NEW_ARRAY(bool, count)};
    bool ok = apply_flags(&settings, flags, line->command, error) &&
              apply_environment(&settings, error) && apply_config(&settings, error) &&
              apply_generation_config(&settings, error);
    free(settings.is_settled);
    line->options.generation.top_k = MAX(line->options.generation.top_k, 0);
    fill_in_from_gpu_type(&line->options);
    return ok && check_together(&line->options, error);
}

bool command_line_parse(int argc, char **argv, CommandLine *line, Error *error) {
    *line = (CommandLine){.command = command_table};
    FlagList flags = {0};
    int count = 0;
    bool ok = read_flags(argc, argv, line, &flags, &count, error);
    for (const Command *command = command_table + 1; command->name && count > 0; command++) {
        line->command = strcmp(argv[1], command->name) == 0 ? command : line->command;
    }
    int named = line->command != command_table;
    if (ok && !line->wants_help && !line->wants_version) {
        ok = apply_sources(line, &flags, error) &&
             operands_read(argv + 1 + named, count - named, line, error);
    }
    free(flags.items);
    return ok;
}
