/* The job as a replica's client: a worker's life, and the exit code for each way in which it fails.
 */
#include "flow/flow.h"
#include "llmbatch/cluster/supervisor.h"
#include "resume/revision.h"
#include "run.h"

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
        .origin = {.device = worker->place->device->name,
                   .tensor_parallel_size = claim->size.shards},
        .tally = &run->tally,
    };
}

void run_worker(void *context, Worker *worker) {
    Run *run = context;
    Replica *replica = site_open_replica(worker, run->teacher, run->options);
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
    progress_finish(&run->progress);
    replica_free(replica);
    worker_close(worker);
}
