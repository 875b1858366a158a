/* The one table of options. Flags, the environment, --config and --help all go by it. */
#ifndef LLMBATCH_CLI_OPTION_TABLE_H
#define LLMBATCH_CLI_OPTION_TABLE_H

#include "llmbatch/job/options.h"

typedef enum {
    COMMAND_RUN = 1 << 0,
    COMMAND_PLAN = 1 << 1,
    COMMAND_TOKENIZE = 1 << 2,
    COMMAND_DOCTOR = 1 << 3,
    COMMAND_STATUS = 1 << 4,
    COMMAND_VERIFY = 1 << 5,
    COMMAND_SHOW = 1 << 6,
    COMMAND_PREPARE = 1 << 7,
    COMMAND_SERVE = 1 << 8,
    /* These take all of a job's options, so that one command line or file serves for each. */
    JOB_COMMANDS = COMMAND_RUN | COMMAND_PLAN | COMMAND_PREPARE | COMMAND_TOKENIZE | COMMAND_DOCTOR,
    /* These take the options of the model, of its report and of its devices. */
    MODEL_COMMANDS = JOB_COMMANDS | COMMAND_SERVE,
    /* These are told of the GPUs, since they run without them. */
    PLANNING_COMMANDS = COMMAND_PLAN | COMMAND_PREPARE,
    FOLDER_COMMANDS = COMMAND_STATUS | COMMAND_VERIFY | COMMAND_SHOW,
} CommandSet;

/* With the type that each is held in. */
typedef enum {
    VALUE_SWITCH,       /* bool */
    VALUE_PATH,         /* char * */
    VALUE_WORD,         /* char *; like a path, it is neither compared across ranks nor echoed */
    VALUE_INTEGER,      /* int64_t */
    VALUE_REAL,         /* double */
    VALUE_CHOICE,       /* int: the index in `placeholder`, whose words are split by | */
    VALUE_LOGPROBS,     /* int64_t: an integer, or 0 for "all" */
    VALUE_SHARD,        /* PartShare */
    VALUE_INDICES,      /* ArrayIndices */
    VALUE_TEMPERATURES, /* Temperatures */
    VALUE_OBJECT,       /* json_t * */
    /* Each use of these adds to the value: */
    VALUE_TEXTS,  /* json_t *: an array of strings */
    VALUE_PATHS,  /* json_t *: the same, but they need not be UTF-8 */
    VALUE_IDS,    /* json_t *: an array of integers */
    VALUE_FIELDS, /* json_t *: an object of strings */
} ValueKind;

typedef struct {
    const char *name;
    const char *placeholder;
    ValueKind kind;
    size_t offset; /* in Options */
    const char *help;
    const char *fallback; /* NULL: the field stays zero */
    double low, high;
    const char *alias;   /* one letter, or a second long name */
    unsigned commands;   /* 0: JOB_COMMANDS */
    const char *heading; /* that starts here in --help */
} Option;

/* Ends with a row without a name. */
extern const Option option_table[];

static inline bool option_applies(const Option *option, unsigned commands) {
    return ((option->commands ? option->commands : JOB_COMMANDS) & commands) != 0;
}

/* Stores the value that `text` spells. The error says what was expected. */
MUST_CHECK bool option_set(const Option *option, Text text, Options *options, Error *error);

/* Releases what the options hold. */
void options_free(Options *options);

#endif
