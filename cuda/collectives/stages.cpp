/* The residual's way from one pipeline stage to the next. It is sent on the stream that computes,
 * since a kernel of NCCL that waited on another would take multiprocessors from the GEMMs.
 *
 * Each shard sends only a slice, over a link that may be slow, and the next stage's shards gather
 * the slices among themselves. */
#include "communicator.h"
#include "overlap.h"

namespace gpu {

/* NCCL picks a protocol by a message's size, and connects and allocates at its first use. */
constexpr int64_t WARM_UP_FLOATS[] = {KIB, 4 * MIB};

struct Slice {
    int64_t first, count;
};

static Slice own_slice(const Device *device, int64_t count) {
    int64_t shards = group_size(device->group);
    return count % shards == 0 ? Slice{device->shard * (count / shards), count / shards}
                               : Slice{0, count};
}

/* Neither thread goes on before both have launched. One that filled its launch queue behind an
 * unmatched kernel could keep the other, in the same process, from launching its own. */
static void shake_hands(Device *device, int peer) {
    group_meet(device->stages, peer);
}

/* Which rows a shard has kept depends on the step's padding, which the next stage cannot know. */
static void rejoin_rows(Device *device, float *residual) {
    const int64_t width = device->blueprint.hidden_size;
    if (dividing_rows_pays(device, device->step_tokens)) {
        for_each_run(device, device->step_tokens, [&](Rows rows) {
            all_gather(device, residual + rows.first * width,
                       part_rows(device, rows) * width * int64_t{sizeof(float)});
        });
    }
}

void send_residual(Device *device, float *residual, int64_t count) {
    rejoin_rows(device, residual);
    Slice slice = own_slice(device, count);
    int next = group_index(device->stages) + 1;
    send_to_stage(device, next, residual + slice.first, slice.count);
    shake_hands(device, next);
}

void receive_residual(Device *device, float *residual, int64_t count) {
    Slice slice = own_slice(device, count);
    int previous = group_index(device->stages) - 1;
    receive_from_stage(device, previous, residual + slice.first, slice.count);
    shake_hands(device, previous);
    if (slice.count < count) {
        all_gather(device, residual, slice.count * int64_t{sizeof(float)});
    }
}

/* Each stage adds 1 to the first of `count` floats that it gets, and hands them on. */
static void check_chain(Device *device, float *values, int64_t count) {
    const int stage = group_index(device->stages);
    float arrived = 0;
    if (stage > 0) {
        receive_from_stage(device, stage - 1, values, count);
        shake_hands(device, stage - 1);
        download(device, &arrived, values, sizeof arrived);
    }
    if (arrived != static_cast<float>(stage)) {
        fail(device, "a stage got other numbers than were sent; try NCCL_P2P_DISABLE=1");
    }
    if (stage + 1 < group_size(device->stages)) {
        float passed = arrived + 1;
        upload(device, values, &passed, sizeof passed);
        send_to_stage(device, stage + 1, values, count);
        shake_hands(device, stage + 1);
    }
    drain(device);
}

void check_stages(Device *device, float *values, int64_t room) {
    for (int64_t count : WARM_UP_FLOATS) {
        check_chain(device, values, MIN(count, room));
    }
}

} // namespace gpu
