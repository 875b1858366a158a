/* The job as a replica's client: a worker's life, and the exit code for each way in which it fails.
 */
#include "flow/flow.h"
#include "llmbatch/base/log.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"
#include "resume/revision.h"
#include "run.h"

static Replica *create_replica(const Run *run, Worker *worker) {
    ReplicaOptions options = {
        .request = sizing_request(run->teacher, run->options, run->site.layout.rules.on_gpu),
        .checkpoint = run->teacher->checkpoint,
        .adapter = run->teacher->adapter,
        .refill = run->options->refill,
        .share_prefixes = !run->options->no_prefix_sharing,
        .swap_bytes =
            run->options->swap_space < 0 ? PLANNED_SWAP : (int64_t)(run->options->swap_space * GIB),
        .longest_answer =
            run->options->task == TASK_SCORE ? 0 : run->options->generation.max_tokens};
    Error error;
    Replica *replica =
        worker_open(worker, &error) ? replica_create(worker, &options, &error) : NULL;
    if (!replica) {
        supervisor_fail(EXIT_REFUSED, worker->name, &error);
    }
    if (worker->index == 0) {
        Buffer text = {0};
        memory_plan_describe(replica_plan(replica), &text);
        int64_t swap_bytes =
            replica_scheduling(replica)->swap_blocks * replica_plan(replica)->state.block_bytes;
        if (swap_bytes > 0) {
            buffer_printf(&text, "; %s of swap space on the host", readable_bytes(swap_bytes).text);
        }
        log_info("memory of each worker: %s", text.data);
        buffer_free(&text);
    }
    return replica;
}

static Flow describe_flow(Run *run, const Worker *worker) {
    const Claim *claim = &run->claim;
    return (Flow){
        .options = run->options,
        .teacher = run->teacher,
        .manifest = claim->manifest,
        .leader = worker,
        .on_gpu = run->site.layout.rules.on_gpu,
        .is_resumed = claim->is_resumed,
        .rules = revision_rules(run->teacher, run->options, claim->manifest),
        .origin = {.device = worker->place->device->name, .tensor_parallel_size = claim->shards},
        .tally = &run->tally,
    };
}

void run_worker(void *context, Worker *worker) {
    Run *run = context;
    Replica *replica = create_replica(run, worker);
    Flow flow = describe_flow(run, worker);
    if (replica_is_leader(replica)) {
        flow_start(&flow, replica_plan(replica)->blueprint.limits.max_tokens);
    }
    Error error;
    if (!replica_load(replica, &error)) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    if (world_rank() == 0) {
        progress_start(&run->progress, run->claim.missing_work, (int64_t)run->claim.missing.count);
    }
    if (replica_is_leader(replica)) {
        flow_feed(&flow, replica);
        flow_finish(&flow);
    } else if (!replica_follow(replica, &error)) {
        supervisor_fail(EXIT_FAILED, worker->name, &error);
    }
    replica_free(replica);
    worker_close(worker);
}
