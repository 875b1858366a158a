#include "input_pass.h"

#include <stdatomic.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"

/* Each holds a record and a window of its archive, and more would only wait for the disk. */
enum { MOST_THREADS = 64 };

static const double watch_seconds = 1;
static const double first_notice_seconds = 5;
static const double notice_gap_seconds = 60;

typedef struct {
    const InputPass *pass;
    atomic_int_fast64_t next_task, tasks_done, records;
    atomic_int_fast64_t task_limit; /* the first task that failed; -1 once the pass is dropped */
    pthread_mutex_t lock;           /* of changes to the limit, and of the error */
    Error *error;
} PassState;

struct PassReader {
    PassState *state;
    pthread_t thread;
    int index;
    int64_t task, file, records_left, uncounted;
    RecordReader *records; /* NULL until the file's first record is asked for */
};

int input_pass_thread_count(const Options *options) {
    int64_t wanted = options->threads > 0 ? options->threads : usable_cpu_count();
    return options->limit > 0 ? 1 : (int)MIN(wanted, MOST_THREADS);
}

int pass_reader_thread(const PassReader *reader) {
    return reader->index;
}

static void count_records(PassReader *reader) {
    atomic_fetch_add(&reader->state->records, reader->uncounted);
    reader->uncounted = 0;
}

static void close_file(PassReader *reader) {
    record_reader_close(reader->records);
    reader->records = NULL;
    count_records(reader);
}

void pass_reader_open(PassReader *reader, int64_t file, int64_t most) {
    close_file(reader);
    reader->file = file;
    reader->records_left = most;
}

static bool is_wanted(const PassReader *reader) {
    return reader->task < atomic_load(&reader->state->task_limit);
}

ReadStatus pass_reader_next(PassReader *reader, Record *record, Error *error) {
    pulse_beat();
    if (reader->records_left == 0 || !is_wanted(reader)) {
        return READ_END;
    }
    if (!reader->records) {
        const InputPass *pass = reader->state->pass;
        reader->records = record_reader_set(
            record_reader_open(pass->options->operands.items + reader->file, 1, error),
            options_reading(pass->options, pass->depth));
    }
    ReadStatus status =
        reader->records ? record_reader_next(reader->records, record, error) : READ_FAILED;
    if (status == READ_RECORD) {
        record->at.file = reader->file;
        reader->records_left--;
        if (++reader->uncounted == KIB) {
            count_records(reader);
        }
    }
    return status;
}

static void end_at(PassState *state, int64_t task, const Error *error) {
    mutex_lock(&state->lock);
    if (task < atomic_load(&state->task_limit)) {
        atomic_store(&state->task_limit, task);
        *state->error = *error;
    }
    mutex_unlock(&state->lock);
}

static void *take_tasks(void *argument) {
    PassReader *reader = argument;
    PassState *state = reader->state;
    const InputPass *pass = state->pass;
    pulse_start("", pass->activity);
    for (;;) {
        reader->task = atomic_fetch_add(&state->next_task, 1);
        if (!is_wanted(reader)) {
            break;
        }
        Error error;
        if (!pass->run(pass->context, reader->task, reader, &error)) {
            end_at(state, reader->task, &error);
        }
        close_file(reader);
        atomic_fetch_add(&state->tasks_done, 1);
    }
    pulse_stop();
    return NULL;
}

static void watch_until_end(PassState *state, pthread_t thread, double *next_notice) {
    const InputPass *pass = state->pass;
    while (!thread_join_within(thread, watch_seconds)) {
        pulse_beat(); /* the threads that read have pulses of their own */
        if (pass->watch && !pass->watch(pass->context)) {
            end_at(state, -1, &(Error){0});
        } else if (clock_seconds() > *next_notice) {
            log_info("%s: %s records so far, and %s of %s file%s", pass->activity,
                     readable_count(atomic_load(&state->records)).text,
                     readable_count(atomic_load(&state->tasks_done)).text,
                     readable_count(pass->task_count).text, plural(pass->task_count));
            *next_notice += notice_gap_seconds;
        }
    }
}

PassResult input_pass_run(const InputPass *pass, Error *error) {
    PassState state = {.pass = pass,
                       .task_limit = pass->task_count,
                       .lock = PTHREAD_MUTEX_INITIALIZER,
                       .error = error};
    int count = (int)MIN(input_pass_thread_count(pass->options), pass->task_count);
    PassReader *readers = NEW_ARRAY(PassReader, count);
    for (int i = 0; i < count; i++) {
        readers[i] = (PassReader){.state = &state, .index = i};
        readers[i].thread = thread_start("scanner", take_tasks, &readers[i]);
    }
    double next_notice = clock_seconds() + first_notice_seconds;
    for (int i = 0; i < count; i++) {
        watch_until_end(&state, readers[i].thread, &next_notice);
    }
    free(readers);
    int64_t limit = atomic_load(&state.task_limit);
    if (limit < 0) {
        return PASS_DROPPED;
    }
    return limit < pass->task_count ? PASS_FAILED : PASS_DONE;
}
