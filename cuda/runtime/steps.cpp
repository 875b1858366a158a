/* Steps in flight, and their CUDA graphs. Each step in flight has its own pinned buffers and its
 * own results on the device, which a second stream copies to the host while the next step runs. A
 * pure decode step is padded to one of a few shapes and replayed as a graph; any other runs
 * eagerly. */
#include <algorithm>

#include "../collectives/communicator.h"
#include "../collectives/overlap.h"

namespace gpu {

/* Each graph holds some of the driver's memory, so the least recently used is evicted. */
constexpr int MAX_GRAPHS = 48;
/* In a longer step, the gaps between kernels are too small a share to matter. */
constexpr int MOST_OVERLAPPED_TOKENS = 512;

struct Flight {
    void *packed;
    char *device_results, *host_results;
    cudaEvent_t computed, returned;
};

struct Graph {
    StepShape shape;
    cudaGraphExec_t executable;
    int64_t last_step;
};

struct StepsInFlight {
    cudaStream_t return_stream;
    Flight flights[STEPS_IN_FLIGHT];
    int64_t submitted, awaited;
    Graph graphs[MAX_GRAPHS];
};

StepsInFlight *steps_create(Device *device) {
    auto *steps = new StepsInFlight();
    check(device, cudaStreamCreateWithFlags(&steps->return_stream, cudaStreamNonBlocking),
          "create a stream");
    int64_t results_bytes = device->work.result_offsets.end;
    for (int i = 0; i < STEPS_IN_FLIGHT && !device->failed; i++) {
        Flight &flight = steps->flights[i];
        flight.packed = allocate_pinned(device, step_packed_capacity(&device->blueprint));
        flight.device_results = device->work.results[i];
        if (device->shard == 0) {
            flight.host_results = static_cast<char *>(allocate_pinned(device, results_bytes));
        }
        flight.computed = create_event(device);
        flight.returned = create_event(device);
    }
    return steps;
}

static void drop_graph(Device *device, Graph &graph) {
    if (graph.executable) {
        check(device, cudaGraphExecDestroy(graph.executable), "destroy a graph");
    }
    graph = {};
}

void steps_free(Device *device) {
    StepsInFlight *steps = device->steps;
    if (!steps) {
        return;
    }
    for (Graph &graph : steps->graphs) {
        drop_graph(device, graph);
    }
    if (steps->return_stream) {
        check(device, cudaStreamDestroy(steps->return_stream), "destroy a stream");
    }
    delete steps;
}

static DeviceStep device_step(const Device *device, const StepShape &shape) {
    StepOffsets offsets = step_offsets(&shape);
    const char *packed = device->work.step;
    DeviceStep step = {};
    step.shape = shape;
    step.results = reinterpret_cast<char *const *>(packed + offsetof(PackedHead, results));
    step.edits_offset =
        reinterpret_cast<const int64_t *>(packed + offsetof(PackedHead, edits_offset));
    step.steerings = reinterpret_cast<const TargetSteering *>(packed + offsets.steerings);
    step.query_ids = reinterpret_cast<const int32_t *>(packed + offsets.query_ids);
    step.targets = reinterpret_cast<const StepTarget *>(packed + offsets.targets);
    step.places = reinterpret_cast<const TokenPlace *>(packed + offsets.places);
    for (int list = 0; list < MAX_SHAPES; list++) {
        step.tiles[list] = reinterpret_cast<const PrefillTile *>(packed + offsets.tiles[list]);
    }
    step.splits = reinterpret_cast<const DecodeSplit *>(packed + offsets.splits);
    step.runs = reinterpret_cast<const RecurrentRun *>(packed + offsets.runs);
    step.blocks = reinterpret_cast<const int32_t *>(packed + offsets.blocks);
    step.latent_lists = device->work.step + offsets.latent;
    return step;
}

static cudaGraphExec_t record(Device *device, const DeviceStep &step, ForwardPass *pass,
                              void *context) {
    if (!check(device, cudaStreamBeginCapture(device->stream, cudaStreamCaptureModeThreadLocal),
               "begin a graph")) {
        return nullptr;
    }
    pass(context, &step);
    await_finished(device);
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    if (check(device, cudaStreamEndCapture(device->stream, &graph),
              "record a graph (--enforce-eager needs none)")) {
        check(device, cudaGraphInstantiateWithFlags(&executable, graph, 0),
              "build a graph (--enforce-eager needs none)");
    }
    if (graph) {
        check(device, cudaGraphDestroy(graph), "destroy a graph");
    }
    return executable;
}

static Graph &find_graph(Device *device, const StepShape &shape) {
    Graph *oldest = device->steps->graphs;
    for (Graph &graph : device->steps->graphs) {
        if (memcmp(&graph.shape, &shape, sizeof shape) == 0) {
            return graph;
        }
        if (graph.last_step < oldest->last_step) {
            oldest = &graph;
        }
    }
    drop_graph(device, *oldest);
    oldest->shape = shape;
    return *oldest;
}

static void replay(Device *device, const DeviceStep &step, ForwardPass *pass, void *context) {
    Graph &graph = find_graph(device, step.shape);
    graph.last_step = device->steps->submitted;
    if (!graph.executable) {
        graph.executable = record(device, step, pass, context);
    }
    if (!device->failed) {
        check(device, cudaGraphLaunch(graph.executable, device->stream), "launch a graph");
    }
}

static void return_results(Device *device, const Flight &flight, int64_t targets) {
    cudaStream_t stream = device->steps->return_stream;
    check(device, cudaEventRecord(flight.computed, device->stream), "record an event");
    check(device, cudaStreamWaitEvent(stream, flight.computed, 0), "wait for an event");
    auto copy = [&](int64_t offset, int64_t bytes) {
        if (bytes > 0 && flight.host_results) {
            check(device,
                  cudaMemcpyAsync(flight.host_results + offset, flight.device_results + offset,
                                  bytes, cudaMemcpyDeviceToHost, stream),
                  "copy results");
        }
    };
    const ResultOffsets &at = device->work.result_offsets;
    const Report &report = device->blueprint.report;
    copy(0, targets * sizeof(TargetSummary));
    copy(at.top_ids, targets * report.top_count * sizeof(int32_t));
    copy(at.logprobs, targets * blueprint_logprob_count(&device->blueprint) * sizeof(float));
    copy(at.draw_ids, targets * report.draw_count * sizeof(int32_t));
    copy(at.draw_logprobs, targets * report.draw_count * sizeof(float));
    copy(at.log_normalizers, targets * report.temperatures.count * sizeof(float));
    copy(at.query_logprobs, targets * report.query_count * sizeof(float));
    check(device, cudaEventRecord(flight.returned, stream), "record an event");
}

/* Rehearses a step with prefill, split decoding, steering and filters, to reach every
 * kernel. */
void load_kernels(Device *device, ForwardPass *pass, void *context) {
    if (device->failed || !(device->group || device->stages)) {
        return;
    }
    StepShape shape = {};
    shape.tokens = shape.splits = 2;
    shape.decode_tokens = shape.targets = 1;
    std::fill_n(shape.tiles, MAX_SHAPES, 1);
    shape.filters = FILTER_TOP_K | FILTER_TOP_P;
    shape.is_steered = true;
    shape.query_count = device->blueprint.report.query_count;
    DeviceStep step = device_step(device, shape);
    rehearse(device, [&] { pass(context, &step); });
}

void submit(Device *device, const Step *step, ForwardPass *pass, void *context) {
    StepsInFlight *steps = device->steps;
    const Blueprint *blueprint = &device->blueprint;
    const StepLimits *limits = &blueprint->limits;
    REQUIRE(steps->submitted - steps->awaited < STEPS_IN_FLIGHT);
    REQUIRE(step->token_count > 0 && step->token_count <= limits->max_tokens &&
            step->span_count <= limits->max_spans && step->block_count <= limits->max_blocks &&
            step->target_count <= limits->max_targets && step->edit_count <= limits->max_edits);
    const Flight &flight = steps->flights[steps->submitted % STEPS_IN_FLIGHT];
    steps->submitted++;
    if (device->failed) {
        return;
    }
    StepShape shape = step_shape(blueprint, step);
    bool as_graph = device->options.use_graphs && step_shape_pad(limits, &shape);
    int64_t bytes = step_pack(blueprint, step, &shape, flight.device_results, flight.packed);
    check(device,
          cudaMemcpyAsync(device->work.step, flight.packed, bytes, cudaMemcpyHostToDevice,
                          device->stream),
          "copy a step");
    DeviceStep on_device = device_step(device, shape);
    on_device.context_passes = latent_lists(&shape.latent, static_cast<char *>(flight.packed) +
                                                               step_offsets(&shape).latent)
                                   .passes;
    device->step_tokens = shape.tokens;
    device->overlaps_launches = device->is_hopper && shape.tokens <= MOST_OVERLAPPED_TOKENS;
    if (as_graph) {
        replay(device, on_device, pass, context);
    } else {
        pass(context, &on_device);
        await_finished(device);
    }
    device->overlaps_launches = false;
    return_results(device, flight, step->target_count);
}

bool wait(Device *device, StepResults *results, Error *error) {
    StepsInFlight *steps = device->steps;
    REQUIRE(steps->awaited < steps->submitted);
    const Flight &flight = steps->flights[steps->awaited % STEPS_IN_FLIGHT];
    steps->awaited++;
    *results = {};
    if (await(device, flight.returned) && flight.host_results) {
        const char *bytes = flight.host_results;
        const ResultOffsets &at = device->work.result_offsets;
        results->summaries = reinterpret_cast<const TargetSummary *>(bytes);
        results->top_ids = reinterpret_cast<const int32_t *>(bytes + at.top_ids);
        results->logprobs = reinterpret_cast<const float *>(bytes + at.logprobs);
        results->draw_ids = reinterpret_cast<const int32_t *>(bytes + at.draw_ids);
        results->draw_logprobs = reinterpret_cast<const float *>(bytes + at.draw_logprobs);
        results->log_normalizers = reinterpret_cast<const float *>(bytes + at.log_normalizers);
        results->query_logprobs = reinterpret_cast<const float *>(bytes + at.query_logprobs);
    }
    return report(device, error);
}

} // namespace gpu
