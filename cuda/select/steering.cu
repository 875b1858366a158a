/* Steering, as edits to the logits in place that are undone after the draw. So the filters need not
 * know of it, and the statistics are of the model's own logits. A block takes a target, and its
 * threads share the edits. What it costs is the draw's pass over the row, which otherwise shares
 * its loads with the statistics' first. */
#include "sample.cuh"

namespace gpu {

constexpr int EDIT_THREADS = 256;

struct SteeringArrays {
    const TargetSteering *steerings;
    const char *packed;
    const int64_t *edits_offset;
    const int32_t *slots;
    float *unedited, *unedited_last;
};

/* The block's target. */
struct SteeredRow {
    TargetSteering steering;
    const LogitEdit *edits;
    float *unedited; /* for each of them */
    int32_t last_token, uncounted;
    float *logits;
    VocabRange vocab;

    DEVICE_INLINE SteeredRow(const Chunk &chunk, const SteeringArrays &arrays,
                             const StepTarget &target)
        : steering(arrays.steerings[target.steering - 1]),
          edits(reinterpret_cast<const LogitEdit *>(arrays.packed + *arrays.edits_offset) +
                steering.first_edit),
          unedited(arrays.unedited + steering.first_edit), last_token(arrays.slots[target.slot]),
          uncounted(steering.counts_last ? last_token : int32_t(NO_TOKEN)),
          logits(chunk.logits + int64_t(blockIdx.x) * chunk.vocab_stride), vocab(chunk.vocab) {
    }

    /* Null for an id of another shard. */
    DEVICE_INLINE float *logit_of(int32_t id) const {
        return id >= vocab.first && id < vocab.first + vocab.count ? logits + (id - vocab.first)
                                                                   : nullptr;
    }
};

static __global__ void __launch_bounds__(EDIT_THREADS) edit(Chunk chunk, SteeringArrays arrays) {
    const StepTarget target = chunk.targets[blockIdx.x];
    if (target.steering == NO_STEERING) {
        return;
    }
    const SteeredRow row(chunk, arrays, target);
    if (threadIdx.x == 0) {
        chunk.steered_draws[blockIdx.x] = 0;
    }
    float *last_logit = threadIdx.x == 0 ? row.logit_of(row.uncounted) : nullptr;
    if (last_logit) {
        arrays.unedited_last[blockIdx.x] = *last_logit;
    }
    __syncthreads();
    bool has_edit_for_last = false;
    for (int i = threadIdx.x; i < row.steering.edit_count; i += EDIT_THREADS) {
        const LogitEdit one = row.edits[i];
        if (float *logit = row.logit_of(one.id)) {
            const float before = *logit;
            row.unedited[i] = before;
            *logit = edited_logit(before, one, row.uncounted, row.steering.penalties);
        }
        has_edit_for_last |= one.id == row.uncounted;
    }
    if (!__syncthreads_or(has_edit_for_last) && last_logit) {
        const LogitEdit one = {row.uncounted, NOT_IN_ROW, 0};
        *last_logit = edited_logit(*last_logit, one, row.uncounted, row.steering.penalties);
    }
}

/* The key of the thread's best. */
static DEVICE_INLINE uint64_t pass_and_choose(const Chunk &chunk, const StepTarget &target) {
    if (target.sampling.temperature > 0) {
        return pass_and_sample(chunk, target, [](float, int) {});
    }
    uint64_t best = 0;
    pass_over_logits(chunk, [&](float logit, int id, int) {
        uint64_t key = make_key(logit, id);
        best = MAX(best, key);
    });
    return best;
}

static __global__ void __launch_bounds__(PASS_THREADS, 2) draw_edited(Chunk chunk) {
    const StepTarget target = chunk.targets[blockIdx.x];
    if (target.steering == NO_STEERING) {
        return;
    }
    const uint64_t best =
        block_reduce<PASS_THREADS>(pass_and_choose(own_piece(chunk), target), Maximum());
    if (threadIdx.x == 0) {
        atomicMax(reinterpret_cast<unsigned long long *>(chunk.steered_draws + blockIdx.x), best);
    }
}

static __global__ void __launch_bounds__(EDIT_THREADS)
    restore_and_force(Chunk chunk, SteeringArrays arrays) {
    const StepTarget target = chunk.targets[blockIdx.x];
    if (target.steering == NO_STEERING) {
        return;
    }
    const SteeredRow row(chunk, arrays, target);
    for (int i = threadIdx.x; i < row.steering.edit_count; i += EDIT_THREADS) {
        const int32_t id = row.edits[i].id;
        if (float *logit = row.logit_of(id); logit && id != row.uncounted) {
            *logit = row.unedited[i];
        }
    }
    if (threadIdx.x == 0) {
        if (float *last_logit = row.logit_of(row.uncounted)) {
            *last_logit = arrays.unedited_last[blockIdx.x];
        }
        const int32_t forced = steering_forced_token(&row.steering, row.last_token);
        if (forced != NO_TOKEN) {
            chunk.steered_draws[blockIdx.x] = make_key(0, forced); /* the same on every shard */
        }
    }
}

static SteeringArrays describe_arrays(const Device *device, const DeviceStep &step,
                                      const SelectScratch &scratch) {
    return {step.steerings,     device->work.step, step.edits_offset,
            device->work.slots, scratch.unedited,  scratch.unedited_last};
}

void edit_logits(Device *device, const DeviceStep &step, const Chunk &chunk,
                 const SelectScratch &scratch) {
    launch(device, edit, {chunk.count, EDIT_THREADS}, chunk,
           describe_arrays(device, step, scratch));
}

void draw_and_restore(Device *device, const DeviceStep &step, const Chunk &chunk,
                      const SelectScratch &scratch) {
    launch(device, draw_edited, {chunk.count, PASS_THREADS, 0, chunk.pieces}, chunk);
    launch(device, restore_and_force, {chunk.count, EDIT_THREADS}, chunk,
           describe_arrays(device, step, scratch));
}

} // namespace gpu
