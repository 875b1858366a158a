#include <stdio.h>

#include "command_line.h"
#include "llmbatch/backend/backend.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/version.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/cluster/launch.h"
#include "llmbatch/job/job.h"
#include "llmbatch/serve/serve.h"

const Command command_table[] = {
    {"", COMMAND_RUN, job_run, "INPUT...",
     "Stores a teacher's logprobs for the inputs, or resumes. Run it alone, or by mpirun or srun."},
    {"plan", COMMAND_PLAN, command_plan, "INPUT...",
     "Counts rows and tokens, and plans layout, memory and disk. Needs no GPU."},
    {"prepare", COMMAND_PREPARE, command_prepare, "INPUT...",
     "Scans the input and writes the manifest, so that the job's GPUs need not wait for that."},
    {"tokenize", COMMAND_TOKENIZE, command_tokenize, "INPUT...",
     "Prints each record's token ids and targets."},
    {"doctor", COMMAND_DOCTOR, job_doctor, "",
     "Launched like a job, checks devices, links, the output folder and a model's layouts."},
    {"serve", COMMAND_SERVE, serve_run, "",
     "Launched like a job, keeps the teacher loaded and scores token ids over HTTP."},
    {"status", COMMAND_STATUS, command_status, "OUT",
     "Says what an output folder holds and lacks."},
    {"verify", COMMAND_VERIFY, command_verify, "OUT", "Reads and checks every byte of it."},
    {"show", COMMAND_SHOW, command_show, "OUT",
     "Prints rows token by token, with the teacher's best alternatives."},
    {0},
};

static ExitCode refuse(const Command *command, const Error *error) {
    if (launch_is_parallel() && command->id & (COMMAND_RUN | COMMAND_DOCTOR | COMMAND_SERVE)) {
        return job_refuse(error);
    }
    log_error("%s", error->message);
    return EXIT_REFUSED;
}

ExitCode cli_main(int argc, char **argv) {
    CommandLine line;
    Error error;
    ExitCode code = EXIT_DONE;
    if (!command_line_parse(argc, argv, &line, &error)) {
        code = refuse(line.command, &error);
    } else if (line.wants_help) {
        help_print(line.command);
    } else if (line.wants_version) {
        printf("llmbatch %s, %s CUDA\n", LLMBATCH_VERSION, cuda_backend() ? "with" : "without");
    } else {
        code = line.command->run(&line.options);
    }
    options_free(&line.options);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        log_error("cannot write to standard output");
        return EXIT_FAILED;
    }
    return code;
}
