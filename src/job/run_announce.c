/* What rank 0 says before the work. */
#include <inttypes.h>

#include "llmbatch/base/log.h"
#include "resume/revision.h"
#include "run.h"

static void announce_sampling(const Run *run) {
    const GenerationSettings *ours = &run->options->generation;
    const struct {
        const char *key;
        double value;
        bool is_shown;
    } settings[] = {{"temperature", ours->temperature, true},
                    {"top_k", (double)ours->top_k, true},
                    {"top_p", ours->top_p, true},
                    {"min_p", ours->min_p, true},
                    {"presence_penalty", ours->presence_penalty, ours->presence_penalty != 0},
                    {"frequency_penalty", ours->frequency_penalty, ours->frequency_penalty != 0},
                    {"repetition_penalty", ours->repetition_penalty, ours->repetition_penalty != 1},
                    {"min_tokens", (double)ours->min_tokens, ours->min_tokens > 0},
                    {"thinking_token_budget", (double)ours->thinking_budget,
                     ours->thinking_budget != NO_THINKING_BUDGET}};
    Buffer line = {0};
    Buffer others = {0};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        if (settings[i].is_shown) {
            buffer_printf(&line, "%s %g, ", settings[i].key, settings[i].value);
        }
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
    const StoredOrigin *origin = &run->claim.origin;
    const char *device = run->site.layout.workers.items[0].device->name;
    if (*origin->device && (origin->tensor_parallel_size != run->claim.size.shards ||
                            strcmp(origin->device, device) != 0)) {
        log_warning("this folder was begun on %s at tensor-parallel size %d, and goes on on %s at "
                    "%d. Values may differ in their last bits; each part records what made it",
                    origin->device, origin->tensor_parallel_size, device, run->claim.size.shards);
    }
}

void run_announce(const Run *run) {
    const Claim *claim = &run->claim;
    Buffer share = {0};
    if (claim->share.count > 1) {
        buffer_printf(&share, " in shard %d/%d", claim->share.index, claim->share.count);
    }
    int64_t records = manifest_record_count(claim->manifest);
    log_info("%s: %s record%s in %s part%s, of which %s to do%s", run->options->output,
             readable_count(records).text, plural(records),
             readable_count(claim->manifest->part_count).text, plural(claim->manifest->part_count),
             readable_count((int64_t)claim->missing.count).text, buffer_text(&share).data);
    buffer_free(&share);
    revision_review(run->teacher, run->options, claim->manifest);
    if (!run->has_work) {
        return;
    }
    site_announce_teacher(&run->site, run->teacher);
    Buffer advice = {0};
    site_announce(&run->site, claim->size, &advice);
    buffer_free(&advice);
    warn_of_other_origin(run);
    if (run->options->task != TASK_SCORE) {
        announce_sampling(run);
    }
}
