/* What rank 0 says before the work, and what it makes of the folder afterwards. */
#include <inttypes.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/store/folder.h"
#include "run.h"

static void announce_sampling(const Run *run) {
    const GenerationSettings *ours = &run->options->generation;
    const struct {
        const char *key;
        double value;
    } settings[] = {{"temperature", ours->temperature},
                    {"top_k", (double)ours->top_k},
                    {"top_p", ours->top_p},
                    {"min_p", ours->min_p}};
    Buffer line = {0};
    Buffer others = {0};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        buffer_printf(&line, "%s %g, ", settings[i].key, settings[i].value);
        const json_t *suggested = json_member(run->teacher->config->generation, settings[i].key);
        if (json_is_number(suggested) && json_number_value(suggested) != settings[i].value) {
            buffer_printf(&others, "%s%s %g",
                          others.size > 0 ? ", " : "; not in force, from generation_config.json: ",
                          settings[i].key, json_number_value(suggested));
        }
    }
    log_info("sampling: %sseed %" PRId64 ", max_tokens %" PRId64 "%s", line.data, ours->seed,
             ours->max_tokens, buffer_text(&others).data);
    buffer_free(&line);
    buffer_free(&others);
}

static void warn_of_other_origin(const Run *run) {
    const Manifest *manifest = run->claim.manifest;
    const char *device = run->site.layout.workers.items[0].device->name;
    if (manifest->tensor_parallel_size != run->claim.shards ||
        strcmp(manifest->device, device) != 0) {
        log_warning("this folder was begun on %s at tensor-parallel size %d, and goes on on %s at "
                    "%d. Values may differ in their last bits; each part records what made it",
                    manifest->device, manifest->tensor_parallel_size, device, run->claim.shards);
    }
}

void run_announce(const Run *run) {
    const Claim *claim = &run->claim;
    Buffer share = {0};
    if (claim->shard.count > 1) {
        buffer_printf(&share, " in shard %d/%d", claim->shard.index, claim->shard.count);
    }
    int64_t records = manifest_record_count(claim->manifest);
    log_info("%s: %s record%s in %s part%s, of which %s to do%s", run->options->output,
             readable_count(records).text, plural(records),
             readable_count(claim->manifest->part_count).text, plural(claim->manifest->part_count),
             readable_count((int64_t)claim->missing.count).text, buffer_text(&share).data);
    buffer_free(&share);
    if (!run->has_work) {
        return;
    }
    log_info(
        "model: %s (%s%s), in %s", run->teacher->directory, run->teacher->config->architecture,
        run->teacher->checkpoint ? "" : ", random weights",
        number_type_name(run->site.layout.rules.on_gpu ? run->teacher->gpu_type : TYPE_FLOAT32));
    Buffer advice = {0};
    site_announce(&run->site, claim->shards, &advice);
    buffer_free(&advice);
    warn_of_other_origin(run);
    if (run->options->task != TASK_SCORE) {
        announce_sampling(run);
    }
}

ExitCode run_conclude(const Run *run) {
    pulse_activity("completing the output folder");
    const Claim *claim = &run->claim;
    const char *folder = run->options->output;
    PartCounts counts = {0};
    bool complete = false;
    Error error;
    if (!manifest_check_current(folder, claim->manifest, &error) ||
        !folder_finish(folder, claim->manifest, &complete, &error) ||
        !folder_count(folder, claim->manifest, claim->shard.index, claim->shard.count, &counts,
                      &error)) {
        log_error("%s", error.message);
        return EXIT_FAILED;
    }
    int64_t expected =
        divide_up(claim->manifest->part_count - claim->shard.index, claim->shard.count);
    if (counts.parts != expected) {
        log_error("%s lacks parts that this job wrote; the same command makes them again", folder);
        return EXIT_FAILED;
    }
    if (complete) {
        log_info("%s is complete", folder);
    } else {
        log_info("shard %d/%d is done, and others are not; `llmbatch status` on %s lists them",
                 claim->shard.index, claim->shard.count, folder);
    }
    if (counts.rejects == 0) {
        return EXIT_DONE;
    }
    bool allowed = rejects_are_allowed(run->options, counts.rejects, counts.records);
    (allowed ? log_warning : log_error)(
        "%s of %s records were rejected, %s --max-reject-fraction %g; `llmbatch status --rejects` "
        "on %s lists them",
        readable_count(counts.rejects).text, readable_count(counts.records).text,
        allowed ? "within" : "more than", run->options->max_reject_fraction, folder);
    return allowed ? EXIT_DONE : EXIT_REJECTS;
}
