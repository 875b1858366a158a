/* A tool of the build. It copies a template from standard input to standard output, and replaces
 * each line @NAME@ by what the tables of commands and options say. */
#include <stdio.h>
#include <stdlib.h>

#include "../command_line.h"
#include "llmbatch/base/version.h"

static const char *dashes(const char *name) {
    return name[1] ? "--" : "-";
}

/* So that roff prints it as it is, and a flag can be pasted from the page. */
static void print_roff(const char *text) {
    printf("\\&");
    for (; *text; text++) {
        const char *escape = *text == '-'    ? "\\-"
                             : *text == '\'' ? "\\(aq"
                             : *text == '\\' ? "\\e"
                                             : NULL;
        printf("%.*s", escape ? (int)strlen(escape) : 1, escape ? escape : text);
    }
}

static void print_styled(char font, const char *before, const char *text) {
    printf("\\f%c", font);
    print_roff(before);
    print_roff(text);
    printf("\\fR");
}

static void print_title(void) {
    printf(".TH LLMBATCH 1 \"\" \"llmbatch %s\" \"User Commands\"\n", LLMBATCH_VERSION);
}

static void print_commands(void) {
    for (const Command *command = command_table; command->name; command++) {
        printf(".TP\n");
        print_styled('B', *command->name ? "llmbatch " : "llmbatch", command->name);
        printf(" [\\fIOPTIONS\\fR] ");
        print_styled('I', "", command->operands);
        printf("\n");
        print_roff(command->summary);
        printf("\n");
    }
}

/* Nothing for an ordinary option of a job. */
static void print_scope(const Option *option) {
    const char *joint = option_applies(option, COMMAND_RUN) ? "Also for " : "Only for ";
    unsigned named = option_applies(option, COMMAND_RUN) ? ~(unsigned)JOB_COMMANDS : ~0U;
    for (const Command *command = command_table; command->name; command++) {
        if (option_applies(option, command->id & named)) {
            printf("%s%s", *joint == ',' ? "" : ".br\n", joint);
            print_styled('B', "", command->name);
            joint = ", ";
        }
    }
    printf("%s", *joint == ',' ? ".\n" : "");
}

static void print_options(void) {
    for (const Option *option = option_table; option->name; option++) {
        if (option->heading) {
            printf(".SS %s\n", option->heading);
        }
        printf(".TP\n");
        if (option->alias) {
            print_styled('B', dashes(option->alias), option->alias);
            printf(", ");
        }
        print_styled('B', dashes(option->name), option->name);
        print_styled('I', *option->placeholder ? " " : "", option->placeholder);
        printf("\n");
        print_roff(option->help);
        if (option->fallback) {
            printf(" [");
            print_roff(option->fallback);
            printf("]");
        }
        printf("\n");
        print_scope(option);
    }
}

static void print_flags(const Option *option, const char *joint) {
    if (option->alias) {
        printf("%s%s%s", dashes(option->alias), option->alias, joint);
    }
    printf("%s%s", dashes(option->name), option->name);
}

static void print_command_cases(void) {
    for (const Command *command = command_table; command->name; command++) {
        printf("    '%s') operand='%s' flags='", command->name, command->operands);
        for (const Option *option = option_table; option->name; option++) {
            if (option_applies(option, command->id)) {
                print_flags(option, " ");
                printf(" ");
            }
        }
        printf("--help --version' ;;\n");
    }
}

static void print_command_names(void) {
    printf("    local commands='");
    for (const Command *command = command_table + 1; command->name; command++) {
        printf("%s%s", command->name, command[1].name ? " " : "'\n");
    }
}

static void print_value_cases(void) {
    for (const Option *option = option_table; option->name; option++) {
        if (option->kind != VALUE_SWITCH) {
            printf("    ");
            print_flags(option, " | ");
            printf(") value='%s' ;;\n", option->placeholder);
        }
    }
}

static const struct {
    const char *line;
    void (*print)(void);
} marks[] = {
    {"@TITLE@\n", print_title},
    {"@COMMANDS@\n", print_commands},
    {"@OPTIONS@\n", print_options},
    {"@COMMAND_NAMES@\n", print_command_names},
    {"@COMMAND_CASES@\n", print_command_cases},
    {"@VALUE_CASES@\n", print_value_cases},
};

static bool fill(const char *line) {
    for (size_t i = 0; i < COUNT_OF(marks); i++) {
        if (strcmp(line, marks[i].line) == 0) {
            marks[i].print();
            return true;
        }
    }
    if (*line == '@') {
        (void)fprintf(stderr, "fill: no such mark: %s", line);
        return false;
    }
    return fputs(line, stdout) >= 0;
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    bool ok = true;
    while (ok && getline(&line, &capacity, stdin) >= 0) {
        ok = fill(line);
    }
    free(line);
    return ok && !ferror(stdin) && fflush(stdout) == 0 && !ferror(stdout) ? 0 : 1;
}
