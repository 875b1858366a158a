#include "pipeline.h"

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"

/* The reader keeps only a few steps ahead: what it holds, an idle replica cannot have. */
enum { STEPS_READ_AHEAD = 3 };

/* Enough for a static batch to hand all its rows over and for the next to start at once. */
static const int64_t unwritten_bytes = 512 * MIB;
static const int64_t spool_budget_bytes = 1 * GIB;

void pipeline_start(Pipeline *pipeline, int32_t step_tokens) {
    pipeline->spool =
        spool_create(pipeline->options->output, packed_target_size(&pipeline->manifest->format),
                     spool_budget_bytes);
    pipeline->parsed = queue_create((int64_t)STEPS_READ_AHEAD * step_tokens);
    pipeline->finished = queue_create(unwritten_bytes);
    pipeline->reader = thread_start("reader", pipeline_read, pipeline);
    pipeline->writer = thread_start("writer", pipeline_write, pipeline);
}

void pipeline_finish(Pipeline *pipeline) {
    PulseState before = pulse_enter(PULSE_RESTING);
    thread_join(pipeline->reader);
    thread_join(pipeline->writer);
    pulse_enter(before);
    queue_free(pipeline->parsed);
    queue_free(pipeline->finished);
    spool_free(pipeline->spool);
}
