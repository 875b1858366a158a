#include "array_share.h"

#include "llmbatch/cluster/launch.h"

static bool find_in_manifest(const Manifest *manifest, int32_t task, ResolvedShare *share) {
    if (!manifest || manifest->task_step <= 0) {
        return false;
    }
    int32_t offset = task - manifest->first_task;
    *share = (ResolvedShare){{offset / manifest->task_step, manifest->share_count},
                             manifest->first_task,
                             manifest->task_step};
    return offset >= 0 && offset % manifest->task_step == 0 &&
           share->parts.index < share->parts.count;
}

static ArrayIndices launched_array(void) {
    return (ArrayIndices){.first = launch_number("SLURM_ARRAY_TASK_MIN"),
                          .last = launch_number("SLURM_ARRAY_TASK_MAX"),
                          .count = launch_number("SLURM_ARRAY_TASK_COUNT"),
                          .step = MAX(launch_number("SLURM_ARRAY_TASK_STEP"), 1)};
}

bool share_resolve(const Options *options, const Manifest *manifest, ResolvedShare *share,
                   Error *error) {
    bool is_described = options->array.count > 0;
    if (options->share.count > 0 && !is_described) {
        *share = (ResolvedShare){.parts = options->share};
        return true;
    }
    ArrayIndices array = is_described ? options->array : launched_array();
    int32_t task = is_described ? array.first : launch_number("SLURM_ARRAY_TASK_ID");
    int32_t first = array.first;
    int32_t last = array.last;
    int32_t count = array.count;
    int32_t step = array.step;
    if (first < 0 || task < first || last < task || count < 1) {
        return FAIL(error, "--shard array works only in a task of a Slurm array (sbatch --array); "
                           "elsewhere give --shard I/N, or prepare for one with --array");
    }
    bool is_even = (last - first) / step + 1 == count && (task - first) % step == 0;
    /* Every task of an array must come to the same answer, so this goes by the whole array. */
    bool lies_within = find_in_manifest(manifest, first, share) && first != manifest->first_task &&
                       find_in_manifest(manifest, last, share) && step % manifest->task_step == 0;
    if ((!is_even || count == 1 || lies_within) && find_in_manifest(manifest, task, share)) {
        return true;
    }
    *share = (ResolvedShare){{(task - first) / step, count}, first, step};
    return is_even ||
           FAIL(error,
                "the array's %d indices from %d to %d are not one range, and task %d is not one "
                "of an array that began %s; use --array=0-%d, or give each task --shard I/N",
                count, first, last, task, options->output, count - 1);
}
