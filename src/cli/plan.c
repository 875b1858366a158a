/* `llmbatch plan`: what a job would read, take and write, worked out without a GPU. */
#include <inttypes.h>
#include <stdio.h>

#include "input_census.h"
#include "llmbatch/backend/backend.h"
#include "llmbatch/base/log.h"
#include "llmbatch/cli/commands.h"
#include "llmbatch/job/prepare.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/store/part_writer.h"

enum { MOST_GPUS_TRIED = 128 };

static const double boundless_gpu_gibibytes = 1e6;

/* About what zstd leaves of a real teacher's targets. */
static const double compressed_share = 0.6;

typedef struct {
    Census census;
    RankInfo *ranks; /* that the layout points into */
    Layout layout;
    int32_t gpus, nodes;
    ReplicaSize size;
    bool spans_nodes, has_kernels;
    Error obstacle; /* without kernels */
    MemoryPlan memory;
    int64_t budget, rows_at_once, disk_bytes;
    TimeEstimate time;
} Plan;

static void plan_free(Plan *plan) {
    census_free(&plan->census);
    layout_free(&plan->layout);
    free(plan->ranks);
}

/* For one rank a node, as `srun --gpus-per-node` starts them. */
static bool lay_out(const Options *options, DeviceInfo model, bool on_gpu, Plan *plan,
                    Error *error) {
    int32_t per_node = on_gpu ? (int32_t)options->gpus_per_node : 1;
    int32_t nodes = (int32_t)divide_up(plan->gpus, per_node);
    layout_free(&plan->layout);
    free(plan->ranks);
    plan->ranks = NEW_ARRAY(RankInfo, nodes);
    for (int32_t gpu = 0; gpu < plan->gpus; gpu++) {
        RankInfo *rank = &plan->ranks[gpu / per_node];
        DeviceInfo *device = &rank->devices[rank->device_count++];
        *device = model;
        REQUIRE(snprintf(rank->host, sizeof rank->host, "%d", gpu / per_node) > 0 &&
                snprintf(device->uuid, sizeof device->uuid, "%d", gpu) > 0);
    }
    LayoutRules rules = {.on_gpu = on_gpu,
                         .workers_per_device = (int32_t)options->workers_per_device};
    return layout_create(plan->ranks, nodes, rules, &plan->layout, error);
}

static GpuSpeeds speeds_given(const Options *options) {
    return (GpuSpeeds){.flops = options->gpu_tflops * 1e12,
                       .memory = options->gpu_bandwidth * 1e9,
                       .link = options->link_speed * 1e9,
                       .network = options->network_speed * 1e9};
}

/* The workload is empty until the census is taken. */
static JobOutline outline(const Options *options, const PlanRequest *request, const Plan *plan) {
    return (JobOutline){.request = request,
                        .layout = &plan->layout,
                        .workload = &plan->census.workload,
                        .speeds = speeds_given(options),
                        .shares = 1,
                        .refill = options->refill};
}

static bool choose_layout(const Options *options, const PlanRequest *request, Plan *plan,
                          Error *error) {
    DeviceInfo gpu = {.memory_bytes = (int64_t)(options->gpu_memory * GIB),
                      .flops = options->gpu_tflops * 1e12};
    JobOutline job = outline(options, request, plan);
    if (!lay_out(options, gpu, true, plan, error) ||
        !sharding_choose(&job, 0, &plan->size, error)) {
        return false;
    }
    plan->nodes = plan->layout.rank_count;
    plan->spans_nodes = !layout_keeps_in_nodes(&plan->layout, replica_workers(plan->size));
    plan->budget = sharding_expected_budget(request, &plan->layout);
    plan->memory = memory_plan_tightest(request, plan->size, plan->budget);
    return true;
}

/* 0 if the options give no size at all. */
static int64_t gpus_given(const Options *options) {
    if (options->gpus > 0 || options->tensor_parallel_size + options->pipeline_parallel_size == 0) {
        return options->gpus;
    }
    return MAX(options->tensor_parallel_size, 1) * MAX(options->pipeline_parallel_size, 1);
}

/* Without --gpus, plans for the fewest that do well. */
static bool plan_gpus(const Options *options, const Teacher *teacher, Plan *plan, Error *error) {
    PlanRequest request = sizing_request(teacher, options, true);
    int64_t given = gpus_given(options);
    bool ok = false;
    for (plan->gpus = given > 0 ? (int32_t)given : 1;; plan->gpus *= 2) {
        ok = choose_layout(options, &request, plan, error);
        if (given > 0 || plan->gpus >= MOST_GPUS_TRIED ||
            (ok && memory_plan_is_roomy(&plan->memory))) {
            break;
        }
    }
    plan->has_kernels = ok && cuda_supports(&plan->memory.blueprint, &plan->obstacle);
    return ok;
}

/* A job with --device cpu is taken to have nodes like this one, as many as --gpus says. */
static bool plan_cpus(const Options *options, Plan *plan, Error *error) {
    DeviceInfo *cpus = NULL;
    int32_t count = 0;
    if (!cpu_backend()->list_devices(&cpus, &count, error)) {
        return false;
    }
    DeviceInfo cpu = {.memory_bytes = cpus->memory_bytes, .flops = cpus->flops};
    free(cpus);
    plan->gpus = (int32_t)MAX(gpus_given(options), 1);
    return lay_out(options, cpu, false, plan, error);
}

static bool check_kernels(const Options *options, const Plan *plan, Error *error) {
    bool is_for_gpus =
        options->device == DEVICE_CUDA || (options->device == DEVICE_AUTO && options->gpus > 0);
    return !is_for_gpus || plan->has_kernels || FAIL(error, "%s", plan->obstacle.message);
}

/* Chooses the layout again, for the census, and works out the rest. */
static bool derive(const Options *options, const Teacher *teacher, Plan *plan, Error *error) {
    PlanRequest request = sizing_request(teacher, options, true);
    if (!choose_layout(options, &request, plan, error)) {
        return false;
    }
    const Census *census = &plan->census;
    /* --after may leave no row. */
    int64_t mean_length =
        MAX(divide_up(census->cache_blocks, MAX(census->rows, 1)), 1) * BLOCK_TOKENS;
    int64_t blocks_per_row = state_row_blocks(&plan->memory.state, mean_length);
    plan->rows_at_once =
        MIN(plan->memory.blueprint.limits.slots, (plan->memory.cache_blocks - 1) / blocks_per_row);
    TargetFormat format = sizing_target_format(teacher, options);
    plan->disk_bytes = (int64_t)(compressed_share *
                                 ((double)census->targets * (double)packed_target_size(&format) +
                                  (double)(census->given_tokens + census->generated_tokens) * 4));
    plan->disk_bytes += census->counts.detail_bytes;
    JobOutline job = outline(options, &request, plan);
    plan->time = time_estimate(&job, &plan->memory);
    return true;
}

static ExitCode foresee_exit(const Options *options, const Plan *plan) {
    Error error;
    if (!check_kernels(options, plan, &error)) {
        log_error("%s", error.message);
        return EXIT_REFUSED;
    }
    const Census *census = &plan->census;
    int64_t room = state_longest_row(&plan->memory.state, plan->memory.cache_blocks);
    if (census->most_fed_tokens > room) {
        log_error("the longest row would not fit in the cache, and its part would be left out; set "
                  "--max-model-len %" PRId64 " or less, or raise --tensor-parallel-size",
                  room + 1);
        return EXIT_FAILED;
    }
    return rejects_are_allowed(options, census->counts.rejects, census->counts.records)
               ? EXIT_DONE
               : EXIT_REJECTS;
}

static void print_json(const Options *options, const Teacher *teacher, const Plan *plan) {
    const Census *census = &plan->census;
    const MemoryPlan *memory = &plan->memory;
    const struct {
        const char *key;
        int64_t value;
    } figures[] = {
        {"records", census->counts.records},
        {"tokenized_records", census->tokenized_records},
        {"rows", census->rows},
        {"old_rows", census->counts.matched.asked - census->counts.matched.lacking},
        {"replacing_rows", census->counts.matched.replacing},
        {"rejects", census->counts.rejects},
        {"truncated", census->truncated},
        {"truncated_tokens", census->notes.cut_tokens},
        {"tokens", census->given_tokens},
        {"max_generated_tokens", census->generated_tokens},
        {"max_targets", census->targets},
        {"longest_row", census->longest_row},
        {"gpus", plan->gpus},
        {"nodes", plan->nodes},
        {"tensor_parallel_size", plan->size.shards},
        {"pipeline_parallel_size", plan->size.stages},
        {"replicas", plan->gpus * options->workers_per_device / replica_workers(plan->size)},
        {"budget_bytes", plan->budget},
        {"weight_bytes", memory->weight_bytes},
        {"working_bytes", memory->working_bytes},
        {"cache_bytes", memory_plan_cache_bytes(memory)},
        {"cache_tokens", memory_plan_cache_tokens(memory)},
        {"recurrent_state_tokens", memory_plan_slab_tokens(memory)},
        {"rows_at_once", plan->rows_at_once},
        {"step_tokens", memory->blueprint.limits.max_tokens},
        {"estimated_disk_bytes", plan->disk_bytes},
    };
    json_t *report = json_object();
    json_put(report, "architecture", json_string(teacher->config->architecture));
    json_put(report, "quantization",
             teacher->config->has_fp8_weights ? json_string("fp8") : json_null());
    json_put(report, "kv_cache_dtype",
             teacher->config->has_fp8_cache ? json_string("fp8") : json_null());
    json_put(report, "gpu_obstacle",
             plan->has_kernels ? json_null() : json_string(plan->obstacle.message));
    for (size_t i = 0; i < COUNT_OF(figures); i++) {
        json_put(report, figures[i].key, json_integer(figures[i].value));
    }
    json_t *inputs = json_array();
    for (size_t i = 0; i < options->operands.count; i++) {
        json_push(inputs, json_string_lossy(text_of(options->operands.items[i])));
    }
    json_put(report, "inputs", inputs);
    json_put(report, "sampled", json_boolean(census_is_sampled(census)));
    json_put(report, "replicas_span_nodes", json_boolean(plan->spans_nodes));
    json_put(report, "estimated_seconds", json_real(plan->time.seconds));
    json_put(report, "estimated_link_seconds", json_real(plan->time.link_seconds));
    json_put(report, "shapes", json_incref(census->shapes));
    json_put(report, "ignored_fields", input_notes_ignored_fields(&census->notes));
    json_put(report, "first_rejects", json_incref(census->first_rejects));
    Buffer text = {0};
    json_write(&text, report, JSON_INDENT(2) | JSON_REAL_PRECISION(4) | JSON_ENSURE_ASCII);
    printf("%s\n", text.data);
    buffer_free(&text);
    json_decref(report);
}

static void print_input(const Census *census) {
    if (census_is_sampled(census)) {
        printf("Sample   %s record%s tokenised: below, only the count of records is exact, the "
               "others are estimates,\n         and the longest row is the sample's\n",
               readable_count(census->tokenized_records).text, plural(census->tokenized_records));
    }
    printf("Input    %s record%s: %s row%s, %s reject%s, %s truncated\n",
           readable_count(census->counts.records).text, plural(census->counts.records),
           readable_count(census->rows).text, plural(census->rows),
           readable_count(census->counts.rejects).text, plural(census->counts.rejects),
           readable_count(census->truncated).text);
    if (census->counts.matched.asked > 0) {
        Buffer line = {0};
        match_counts_describe(&census->counts.matched, &line);
        printf("         %s\n", line.data);
        buffer_free(&line);
    }
    const char *task = NULL;
    json_t *shapes = NULL;
    json_object_foreach (census->shapes, task, shapes) {
        const char *shape = NULL;
        json_t *count = NULL;
        json_object_foreach (shapes, shape, count) {
            printf("         %s to %s, as %s\n", readable_count(json_integer_value(count)).text,
                   task, shape);
        }
    }
    json_t *notes = input_notes_lines(&census->notes);
    for (size_t i = 0; i < json_array_size(notes); i++) {
        printf("         %s\n", json_string_value(json_array_get(notes, i)));
    }
    json_decref(notes);
    for (size_t i = 0; i < json_array_size(census->first_rejects); i++) {
        Buffer line = {0};
        census_describe_reject(json_array_get(census->first_rejects, i), &line);
        printf("         rejected %s\n", line.data);
        buffer_free(&line);
    }
    printf("Tokens   %s given, up to %s generated, up to %s targets; the longest row has %s\n",
           readable_count(census->given_tokens).text, readable_count(census->generated_tokens).text,
           readable_count(census->targets).text, readable_count(census->longest_row).text);
}

static void print_model(const Teacher *teacher, const Plan *plan) {
    const ModelConfig *config = teacher->config;
    printf("Model    %s, %d layers", config->architecture, config->layer_count);
    const MoeShape *moe = model_config_moe(config);
    if (moe) {
        printf(", %d of %d experts a token", moe->experts_per_token, moe->expert_count);
    }
    printf(", in %s%s\n", number_type_name(teacher->gpu_type),
           model_config_quantization_note(config));
    if (!plan->has_kernels) {
        printf("         It cannot run on a GPU: %s\n", plan->obstacle.message);
    }
}

static void print_text(const Options *options, const Teacher *teacher, const Plan *plan) {
    print_input(&plan->census);
    print_model(teacher, plan);
    int64_t replicas = plan->gpus * options->workers_per_device / replica_workers(plan->size);
    Buffer size = {0};
    replica_size_describe(plan->size, &size);
    printf("Layout   %d GPU%s of %g GiB on %d node%s: %" PRId64 " replica%s of %s%s\n", plan->gpus,
           plural(plan->gpus), options->gpu_memory, plan->nodes, plural(plan->nodes), replicas,
           plural(replicas), size.data, plan->spans_nodes ? ", across nodes" : "");
    buffer_free(&size);
    Buffer memory = {0};
    memory_plan_describe(&plan->memory, &memory);
    printf("Memory   per GPU, %s\n", memory.data);
    buffer_free(&memory);
    printf("Batch    %s %s at once\n", readable_count(plan->rows_at_once).text,
           plan->rows_at_once == 1 ? "row of the mean length fits" : "rows of the mean length fit");
    printf("Disk     an estimated %s\n", readable_bytes(plan->disk_bytes).text);
    printf("Time     an estimated %s at %g TFLOP/s and %g GB/s a GPU",
           readable_seconds(plan->time.seconds).text, options->gpu_tflops, options->gpu_bandwidth);
    if (teacher->config->has_fp8_weights) {
        printf(", with FP8 GEMMs at %.0f TFLOP/s", options->gpu_tflops * plan->time.fp8_speedup);
    }
    if (replica_workers(plan->size) > 1 && plan->time.seconds > 0) {
        printf(", %.0f%% of it waiting for links of %g GB/s",
               100 * plan->time.link_seconds / plan->time.seconds, options->link_speed);
        if (plan->spans_nodes) {
            printf(" and a network of %g GB/s", options->network_speed);
        }
    }
    printf("%s\n", plan->census.generated_tokens > 0
                       ? "\n         Both take every answer to run to --max-tokens"
                       : "");
}

/* The job will choose its layout for itself, so a model too large for --gpu-memory, which is often
 * only the default, is no reason to leave the scan to it. */
static bool plan_gpus_for_parts(const Options *options, const Teacher *teacher, Plan *plan,
                                Error *error) {
    Error refusal;
    if (!plan_gpus(options, teacher, plan, &refusal)) {
        Options roomier = *options;
        roomier.gpu_memory = boundless_gpu_gibibytes;
        if (!plan_gpus(&roomier, teacher, plan, error)) {
            return false;
        }
        log_warning("parts are sized for larger GPUs than --gpu-memory says: %s", refusal.message);
    }
    return check_kernels(options, plan, error);
}

static ExitCode prepare(const Options *options, const Teacher *teacher) {
    Error error;
    Plan plan = {0};
    bool ok = options->device == DEVICE_CPU ? plan_cpus(options, &plan, &error)
                                            : plan_gpus_for_parts(options, teacher, &plan, &error);
    if (!ok) {
        log_error("%s", error.message);
    }
    ExitCode code = EXIT_REFUSED;
    if (ok) {
        GpuSpeeds speeds = speeds_given(options);
        speeds.flops = plan.layout.workers.items[0].device->flops;
        code = job_prepare(options, teacher, &plan.layout, speeds);
    }
    plan_free(&plan);
    return code;
}

ExitCode command_prepare(const Options *options) {
    Error error;
    Teacher *teacher = teacher_load(options, NEED_WEIGHTS, &error);
    if (!teacher) {
        log_error("%s", error.message);
        return EXIT_REFUSED;
    }
    ExitCode code = prepare(options, teacher);
    teacher_free(teacher);
    return code;
}

ExitCode command_plan(const Options *options) {
    Error error;
    Plan plan = {0};
    Teacher *teacher = teacher_load(options, options->prepare ? NEED_WEIGHTS : NEED_CONFIG, &error);
    ExitCode code = EXIT_REFUSED;
    if (teacher && plan_gpus(options, teacher, &plan, &error) &&
        census_take(options, teacher, &plan.census, &error) &&
        derive(options, teacher, &plan, &error)) {
        (options->json ? print_json : print_text)(options, teacher, &plan);
        code = foresee_exit(options, &plan);
    } else {
        log_error("%s", error.message);
    }
    if (options->prepare && code != EXIT_REFUSED) {
        ExitCode prepared = prepare(options, teacher);
        code = prepared == EXIT_DONE ? code : prepared;
    }
    plan_free(&plan);
    teacher_free(teacher);
    return code;
}
