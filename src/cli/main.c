#include "llmbatch/cli/commands.h"

int main(int argc, char **argv) {
    return (int)cli_main(argc, argv);
}
