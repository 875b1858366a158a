/* --help, from the tables of commands and options. cli_main() checks that it was written. */
#include <stdio.h>

#include "command_line.h"

enum { HELP_COLUMN = 32 };

static void print_usage(const Command *command) {
    printf("  llmbatch %s%s[OPTIONS] %s\n      %s\n", command->name, *command->name ? " " : "",
           command->operands, command->summary);
}

static void print_option(const Option *option) {
    Buffer flags = {0};
    if (option->alias) {
        buffer_printf(&flags, "%s%s, ", option->alias[1] ? "--" : "-", option->alias);
    }
    buffer_printf(&flags, "%s%s %s", option->name[1] ? "--" : "-", option->name,
                  option->placeholder);
    if (flags.size + 3 > HELP_COLUMN) {
        printf("  %s\n%*s", flags.data, HELP_COLUMN, "");
    } else {
        printf("  %-*s", HELP_COLUMN - 2, flags.data);
    }
    printf("%s", option->help);
    if (option->fallback) {
        printf(" [%s]", option->fallback);
    }
    printf("\n");
    buffer_free(&flags);
}

void help_print(const Command *command) {
    printf("Usage:\n");
    print_usage(command);
    for (const Command *other = command + 1; command->id == COMMAND_RUN && other->name; other++) {
        print_usage(other);
    }
    const char *heading = NULL;
    for (const Option *option = option_table; option->name; option++) {
        heading = option->heading ? option->heading : heading;
        if (option_applies(option, command->id)) {
            if (heading) {
                printf("\n%s:\n", heading);
                heading = NULL;
            }
            print_option(option);
        }
    }
    printf(
        "\nEach option can also come from the environment, as LLMBATCH_MAX_TOKENS does for\n"
        "--max-tokens, or from --config. A flag beats the environment, which beats the file.\n"
        "`llmbatch COMMAND --help` lists a command's own options, and --version names the build.\n"
        "\nExit codes: 0 done, 1 failed, 2 refused before any work, 3 done with too many rejects,\n"
        "75 stopped by a signal. After 1 or 75, the same command resumes.\n");
}
