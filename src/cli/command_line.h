/* From the command line, the environment and --config to a command and its Options. */
#ifndef LLMBATCH_CLI_COMMAND_LINE_H
#define LLMBATCH_CLI_COMMAND_LINE_H

#include "option_table.h"

typedef struct {
    const char *name; /* empty for the job itself */
    CommandSet id;
    ExitCode (*run)(const Options *options);
    const char *operands, *summary;
} Command;

/* The job comes first, and a row without a name last. */
extern const Command command_table[];

typedef struct {
    const Command *command;
    bool wants_help, wants_version;
    Options options;
} CommandLine;

/* A flag beats the environment, which beats --config. After a failure too, `command` is set and the
 * caller frees the options. */
MUST_CHECK bool command_line_parse(int argc, char **argv, CommandLine *line, Error *error);

/* Sets the operands from the words left over, and what follows from them. */
MUST_CHECK bool operands_read(char *const *words, int count, CommandLine *line, Error *error);

void help_print(const Command *command);

#endif
