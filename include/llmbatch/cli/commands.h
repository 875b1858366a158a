/* The commands. Each prints data on standard output and messages on standard error. */
#ifndef LLMBATCH_CLI_COMMANDS_H
#define LLMBATCH_CLI_COMMANDS_H

#include "llmbatch/job/options.h"

/* The whole program. */
ExitCode cli_main(int argc, char **argv);

ExitCode command_plan(const Options *options);
ExitCode command_prepare(const Options *options);
ExitCode command_tokenize(const Options *options);

/* These take the output folder as their one operand. */
ExitCode command_status(const Options *options);
ExitCode command_verify(const Options *options);
ExitCode command_show(const Options *options);

#endif
