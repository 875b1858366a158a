#include "flow.h"

#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"

/* The reader keeps only a few steps ahead: what it holds, an idle replica cannot have. */
enum { STEPS_READ_AHEAD = 3 };

/* Enough for a static batch to hand all its rows over and for the next to start at once. */
static const int64_t unwritten_bytes = 512 * MIB;
static const int64_t spool_budget_bytes = 1 * GIB;

void flow_start(Flow *flow, int32_t step_tokens) {
    flow->spool = spool_create(flow->options->output, packed_target_size(&flow->manifest->format),
                               spool_budget_bytes);
    flow->parsed = queue_create((int64_t)STEPS_READ_AHEAD * step_tokens);
    flow->finished = queue_create(unwritten_bytes);
    flow->reader = thread_start("reader", flow_read, flow);
    flow->writer = thread_start("writer", flow_write, flow);
}

void flow_finish(Flow *flow) {
    PulseState before = pulse_enter(PULSE_RESTING);
    thread_join(flow->reader);
    thread_join(flow->writer);
    pulse_enter(before);
    queue_free(flow->parsed);
    queue_free(flow->finished);
    spool_free(flow->spool);
}
