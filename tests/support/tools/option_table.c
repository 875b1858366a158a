/* Prints the table of options as JSON Lines, with the commands that take each. */
#include <stdio.h>

#include "../../../src/cli/command_line.h"
#include "llmbatch/base/json.h"

int main(void) {
    for (const Option *option = option_table; option->name; option++) {
        json_t *commands = json_array();
        for (const Command *command = command_table; command->name; command++) {
            if (option_applies(option, command->id)) {
                json_push(commands, json_string(command->name));
            }
        }
        json_t *row = json_pack("{ss ss? ss ss ss? so}", "name", option->name, "alias",
                                option->alias, "placeholder", option->placeholder, "help",
                                option->help, "default", option->fallback, "commands", commands);
        REQUIRE(json_dumpf(row, stdout, 0) == 0 && putchar('\n') != EOF);
        json_decref(row);
    }
    return 0;
}
