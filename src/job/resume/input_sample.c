#include "llmbatch/job/input_sample.h"

#include <stdatomic.h>

#include "input_pass.h"
#include "llmbatch/base/random.h"
#include "llmbatch/base/thread.h"

typedef struct {
    const Options *options;
    size_t size;
    int64_t *file_records;
    int64_t records_taken;  /* only under --limit, when there is one thread */
    _Atomic uint64_t bound; /* no record with a higher lot can still be drawn */
    pthread_mutex_t lock;   /* of the sample */
    InputSample *sample;
} Draw;

static int compare_places(const void *a, const void *b) {
    InputPosition first = ((const SampledRecord *)a)->record.at;
    InputPosition second = ((const SampledRecord *)b)->record.at;
    int64_t difference =
        first.file != second.file ? first.file - second.file : first.record - second.record;
    return (difference > 0) - (difference < 0);
}

static int compare_lots(const void *a, const void *b) {
    uint64_t first = ((const SampledRecord *)a)->lot;
    uint64_t second = ((const SampledRecord *)b)->lot;
    return (first > second) - (first < second);
}

static void drop_from(InputSample *sample, size_t first) {
    while (sample->drawn.count > first) {
        free((char *)sample->drawn.items[--sample->drawn.count].record.json.data);
    }
}

static void keep_lowest(Draw *draw) {
    InputSample *sample = draw->sample;
    if (sample->drawn.count > draw->size) {
        qsort(sample->drawn.items, sample->drawn.count, sizeof(SampledRecord), compare_lots);
        drop_from(sample, draw->size);
        atomic_store(&draw->bound, sample->drawn.items[draw->size - 1].lot);
    }
}

static void offer(Draw *draw, Record record) {
    uint64_t lot = random_key(random_key(0, (uint64_t)record.at.file), (uint64_t)record.at.record);
    if (lot <= atomic_load(&draw->bound)) {
        record.json.data = duplicate(record.json.data, record.json.size);
        mutex_lock(&draw->lock);
        ARRAY_PUSH(&draw->sample->drawn, (SampledRecord){lot, record});
        if (draw->sample->drawn.count > draw->size + draw->size / 4) {
            keep_lowest(draw);
        }
        mutex_unlock(&draw->lock);
    }
}

static bool draw_from_file(void *context, int64_t file, PassReader *reader, Error *error) {
    Draw *draw = context;
    pass_reader_open(reader, file, records_allowed(draw->options, draw->records_taken));
    int64_t records = 0;
    Record record;
    ReadStatus status = READ_RECORD;
    for (; (status = pass_reader_next(reader, &record, error)) == READ_RECORD; records++) {
        offer(draw, record);
    }
    draw->file_records[file] = records;
    if (draw->options->limit > 0) {
        draw->records_taken += records;
    }
    return status != READ_FAILED;
}

/* A pass counts each file's records from 0. */
static void number_records(const Draw *draw) {
    InputSample *sample = draw->sample;
    if (sample->drawn.count > 1) {
        qsort(sample->drawn.items, sample->drawn.count, sizeof(SampledRecord), compare_places);
    }
    size_t next = 0;
    for (int64_t file = 0; file < (int64_t)draw->options->operands.count; file++) {
        while (next < sample->drawn.count && sample->drawn.items[next].record.at.file == file) {
            sample->drawn.items[next++].record.at.record += sample->input_records;
        }
        sample->input_records += draw->file_records[file];
    }
}

bool input_sample_draw(const Options *options, int64_t size, InputSample *sample, Error *error) {
    *sample = (InputSample){0};
    Draw draw = {.options = options,
                 .size = (size_t)size,
                 .file_records = NEW_ARRAY(int64_t, options->operands.count),
                 .bound = UINT64_MAX,
                 .lock = PTHREAD_MUTEX_INITIALIZER,
                 .sample = sample};
    InputPass pass = {.options = options,
                      .activity = "sampling the input",
                      .task_count = (int64_t)options->operands.count,
                      .context = &draw,
                      .run = draw_from_file};
    bool ok = input_pass_run(&pass, error) == PASS_DONE;
    keep_lowest(&draw);
    number_records(&draw);
    free(draw.file_records);
    return ok;
}

void input_sample_free(InputSample *sample) {
    drop_from(sample, 0);
    free(sample->drawn.items);
}
