/* The words that are not options: inputs, lists and folders of them, or an output folder. */
#include <sys/stat.h>

#include "command_line.h"
#include "llmbatch/base/file.h"
#include "llmbatch/input/dataset_folder.h"

/* A path a line. Paths count from the working folder, as on the command line. */
static bool read_list(const char *path, Options *options, Error *error) {
    Buffer content = {0};
    size_t before = options->operands.count;
    bool ok = file_read_text(path, &content, error) &&
              (strlen(content.data) == content.size ||
               FAIL(error, "the list %s holds NUL bytes; save it as UTF-8, a path a line", path));
    char *rest = NULL;
    for (char *line = ok ? strtok_r(content.data, "\r\n", &rest) : NULL; line;
         line = strtok_r(NULL, "\r\n", &rest)) {
        if (line[strspn(line, " \t")] != '\0') {
            ARRAY_PUSH(&options->operands, string_copy(line));
        }
    }
    buffer_free(&content);
    return ok && (options->operands.count > before || FAIL(error, "the list %s is empty", path));
}

/* Of "." and "..", the name that the folder has in its parent. */
static char *own_name(const char *path) {
    const char *name = path_name(path);
    char *real = name[strspn(name, ".")] == '\0' ? realpath(path, NULL) : NULL;
    char *copy = string_copy(real ? path_name(real) : name);
    free(real);
    return copy;
}

static char *default_output(const char *input) {
    static const char *const endings[] = {".gz",     ".zst",     ".zstd",  ".jsonl",  ".json",
                                          ".ndjson", ".parquet", ".arrow", ".arrows", ".feather"};
    char *path = string_copy(input);
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/'; end--) {
        path[end - 1] = '\0';
    }
    char *name = own_name(path);
    size_t length = strlen(name);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        size_t ending = strlen(endings[i]);
        if (length > ending && strncasecmp(name + length - ending, endings[i], ending) == 0) {
            length -= ending;
        }
    }
    /* The output of NAME.logprobs stands beside it. */
    const size_t own = strlen(".logprobs");
    bool is_output = length > own && strcmp(name + length - own, ".logprobs") == 0;
    char *output = is_output ? string_format("./%.*s.scored.logprobs", (int)(length - own), name)
                             : string_format("./%.*s.logprobs", (int)length, name);
    free(name);
    free(path);
    return output;
}

static bool list_folder(const char *folder, Options *options, PathList *files, Error *error) {
    bool is_output = false;
    if (!dataset_folder_is_output(folder, &is_output, error)) {
        return false;
    }
    if (is_output && !options->input_folders) {
        options->input_folders = input_folders_create((int32_t)options->query_ids);
    }
    return is_output ? input_folders_add(options->input_folders, folder, files, error)
                     : dataset_folder_list(folder, files, error);
}

/* Whatever is not known to be a folder stays, for its reader to judge. */
static bool expand_folders(Options *options, Error *error) {
    PathList files = {0};
    bool ok = true;
    for (size_t i = 0; i < options->operands.count; i++) {
        char *input = options->operands.items[i];
        struct stat status;
        if (ok && stat(input, &status) == 0 && S_ISDIR(status.st_mode)) {
            ok = list_folder(input, options, &files, error);
            free(input);
        } else {
            ARRAY_PUSH(&files, input);
        }
    }
    options->operands.count = 0;
    for (size_t i = 0; i < files.count; i++) {
        ARRAY_PUSH(&options->operands, files.items[i]);
    }
    free((void *)files.items);
    return ok;
}

static bool check_model(const Options *options, Error *error) {
    return options->model || FAIL(error, "no model was given; use --model or set LLMBATCH_MODEL");
}

bool operands_read(char *const *words, int count, CommandLine *line, Error *error) {
    Options *options = &line->options;
    const Command *command = line->command;
    if (command->id & FOLDER_COMMANDS) {
        if (count != 1) {
            return FAIL(error, "`llmbatch %s` takes one output folder", command->name);
        }
        ARRAY_PUSH(&options->operands, string_copy(words[0]));
        return true;
    }
    if (command->id == COMMAND_SERVE) {
        return count == 0 ? check_model(options, error)
                          : FAIL(error, "`llmbatch serve` takes only options; rows come over HTTP");
    }
    for (int i = 0; i < count; i++) {
        if (words[i][0] != '@') {
            ARRAY_PUSH(&options->operands, string_copy(words[i]));
        } else if (!read_list(words[i] + 1, options, error)) {
            return false;
        }
    }
    if (!options->output && options->operands.count > 0) {
        options->output = default_output(options->operands.items[0]);
    }
    if (command->id == COMMAND_DOCTOR) {
        return true;
    }
    if (count == 0) {
        return FAIL(error, "no input was given; see `llmbatch --help`");
    }
    bool exists = true;
    if (!options->model && count > 1 && !path_check_exists(words[0], &exists, error)) {
        return false;
    }
    if (!exists) {
        return FAIL(error, "'%s' is neither a command nor a file; see `llmbatch --help`", words[0]);
    }
    return check_model(options, error) && expand_folders(options, error);
}
