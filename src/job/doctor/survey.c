#include "survey.h"

#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"
#include "llmbatch/replica/sharding.h"

/* With so many, every family shows each of its kinds of layer. */
enum { FEWEST_LAYERS = 6 };
/* Rounding moves logprobs by hundredths of their spread, and a lost or garbled addend by most. */
static const double greatest_difference = 0.25;

/* Two long jobs, by which the layouts are ranked. */
static const RowGroup typical_rows[TRIAL_TASKS] = {
    [TRIAL_SCORING] = {.rows = 1e6, .given = 1024, .scored = 1023},
    [TRIAL_GENERATING] = {.rows = 1e6, .given = 256, .generated = 1024},
};

static JobOutline outline(const Site *site, const PlanRequest *request) {
    return (JobOutline){.request = request,
                        .layout = &site->layout,
                        .speeds = gpu_speeds_of(&site->layout),
                        .shares = 1};
}

static MemoryPlan expected_plan(const JobOutline *job, ReplicaSize size) {
    return memory_plan_tightest(job->request, size,
                                sharding_expected_budget(job->request, job->layout));
}

static double estimated_seconds(JobOutline job, const MemoryPlan *plan, RowGroup rows) {
    Workload workload = {.items = &rows, .count = 1};
    job.workload = &workload;
    return time_estimate(&job, plan).seconds;
}

static void add_layout(Survey *survey, ReplicaSize size) {
    for (int32_t i = 0; i < survey->count; i++) {
        ReplicaSize other = survey->layouts[i].size;
        if (other.shards == size.shards && other.stages == size.stages) {
            return;
        }
    }
    survey->layouts[survey->count++].size = size;
}

/* The tasks take turns to name their fastest. One place stays free, for the plainest layout. */
static void add_fastest(Survey *survey, const JobOutline *job, const ReplicaSizes *sizes) {
    double *seconds = NEW_ARRAY(double, TRIAL_TASKS * sizes->count); /* [tasks, sizes] */
    for (size_t i = 0; i < sizes->count; i++) {
        MemoryPlan plan = expected_plan(job, sizes->items[i]);
        for (size_t task = 0; task < TRIAL_TASKS; task++) {
            seconds[task * sizes->count + i] = estimated_seconds(*job, &plan, typical_rows[task]);
        }
    }
    for (size_t turn = 0;
         turn < TRIAL_TASKS * sizes->count && survey->count < MOST_SURVEYED_LAYOUTS - 1; turn++) {
        double *left = seconds + turn % TRIAL_TASKS * sizes->count;
        size_t best = 0;
        for (size_t i = 1; i < sizes->count; i++) {
            best = left[i] < left[best] ? i : best;
        }
        left[best] = INFINITY;
        add_layout(survey, sizes->items[best]);
    }
    free(seconds);
}

static ReplicaSizes fitting_sizes(const JobOutline *job) {
    ReplicaSizes sizes = {0};
    Error error;
    supervisor_agree(sharding_list(job, &sizes, &error), &error);
    return sizes;
}

static int compare_sizes(const void *left, const void *right) {
    ReplicaSize a = ((const SurveyedLayout *)left)->size;
    ReplicaSize b = ((const SurveyedLayout *)right)->size;
    return a.shards != b.shards ? a.shards - b.shards : a.stages - b.stages;
}

static double difference(const TrialOutcome *outcome, const TrialOutcome *first) {
    double mean = 0;
    for (int32_t i = 0; i < first->logprob_count; i++) {
        mean += (double)first->logprobs[i] / first->logprob_count;
    }
    double changes = 0;
    double spread = 0;
    for (int32_t i = 0; i < first->logprob_count; i++) {
        changes += fabs((double)outcome->logprobs[i] - first->logprobs[i]);
        spread += fabs(first->logprobs[i] - mean);
    }
    return changes / fmax(spread, 1e-6);
}

static void note_fault(Survey *survey, const Site *site, ReplicaSize size, int32_t replica,
                       const char *what) {
    if (!survey->has_fault) {
        Buffer name = {0};
        replica_size_describe(size, &name);
        const Layout *layout = &site->layout;
        const WorkerPlace *leader =
            &layout->workers.items[(int64_t)replica * replica_workers(size)];
        buffer_printf(&name, ", replica %d (from rank %d on %s, ", replica, leader->address.rank,
                      leader->rank->host);
        layout_describe_worker(layout, leader, &name);
        error_set(&survey->fault, "with %s) %s", name.data, what);
        survey->has_fault = true;
        buffer_free(&name);
    }
}

/* Cards of different kinds may round differently. */
static bool has_one_kind_of_device(const Layout *layout) {
    for (size_t i = 1; i < layout->workers.count; i++) {
        const WorkerPlace *worker = &layout->workers.items[i];
        if (strcmp(worker->device->name, worker[-1].device->name) != 0) {
            return false;
        }
    }
    return true;
}

static void judge(Survey *survey, const Site *site, SurveyedLayout *layout,
                  const TrialOutcome *outcomes, const TrialOutcome *first, uint64_t hash) {
    layout->has_same_bits = true;
    for (int32_t replica = 0; replica < layout->replicas; replica++) {
        double off = difference(&outcomes[replica], first);
        layout->difference =
            off <= layout->difference || isnan(layout->difference) ? layout->difference : off;
        layout->has_same_bits = layout->has_same_bits && outcomes[replica].hash == hash;
        if (!(off <= greatest_difference)) {
            note_fault(survey, site, layout->size, replica,
                       isnan(off) ? "could not score its rows, or gave logits that are not finite"
                                  : "gave values far from the first layout's");
        } else if (outcomes[replica].hash != hash && has_one_kind_of_device(&site->layout)) {
            note_fault(survey, site, layout->size, replica,
                       "gave other bits than the first replica with as many shards");
        }
    }
}

static void note_times(SurveyedLayout *layout, const JobOutline *job, const MemoryPlan *plan,
                       const TrialOutcome *outcomes) {
    for (TrialTask task = 0; task < TRIAL_TASKS; task++) {
        RowGroup rows = trial_rows(task, plan);
        rows.rows *= layout->replicas;
        double tokens = rows.rows * (rows.scored + rows.generated);
        double seconds = 0;
        for (int32_t replica = 0; replica < layout->replicas; replica++) {
            seconds = fmax(seconds, outcomes[replica].seconds[task]);
            layout->load_seconds = fmax(layout->load_seconds, outcomes[replica].load_seconds);
        }
        layout->rates[task] = tokens / seconds;
        layout->estimated_rates[task] =
            job->request->on_gpu ? tokens / estimated_seconds(*job, plan, rows) : 0;
    }
}

static void announce(const Survey *survey, int32_t index) {
    Buffer name = {0};
    replica_size_describe(survey->layouts[index].size, &name);
    log_info("trying layout %d of %d: %s", index + 1, survey->count, name.data);
    buffer_free(&name);
}

static void try_layouts(Survey *survey, const Site *site, const Teacher *teacher,
                        const Options *options, const JobOutline *job) {
    TrialOutcome first = {0};
    uint64_t hash = 0;
    for (int32_t i = 0; i < survey->count; i++) {
        SurveyedLayout *layout = &survey->layouts[i];
        if (world_rank() == 0) {
            announce(survey, i);
        }
        MemoryPlan plan = expected_plan(job, layout->size);
        TrialOutcome *outcomes = trial_run(site, teacher, options, &plan);
        layout->replicas = (int32_t)site->layout.workers.count / replica_workers(layout->size);
        layout->is_first_of_its_shards = i == 0 || layout[-1].size.shards != layout->size.shards;
        first = i == 0 ? outcomes[0] : first;
        hash = layout->is_first_of_its_shards ? outcomes[0].hash : hash;
        judge(survey, site, layout, outcomes, &first, hash);
        note_times(layout, job, &plan, outcomes);
        free(outcomes);
    }
}

Survey survey_take(const Site *site, const Teacher *teacher, const Options *options) {
    pulse_activity("trying layouts");
    const bool on_gpu = site->layout.rules.on_gpu;
    Survey survey = {.architecture = teacher->config->architecture,
                     .layers = FEWEST_LAYERS,
                     .model_layers = teacher->config->layer_count};
    PlanRequest request = sizing_request(teacher, options, on_gpu);
    const JobOutline job = outline(site, &request);
    survey.speeds = on_gpu ? job.speeds : (GpuSpeeds){0};
    ReplicaSizes sizes = fitting_sizes(&job);
    add_fastest(&survey, &job, &sizes);
    free(sizes.items);
    for (int32_t i = 0; i < survey.count; i++) {
        survey.layers = MAX(survey.layers, survey.layouts[i].size.stages);
    }
    survey.layers = MIN(survey.layers, survey.model_layers);

    ModelConfig config = model_config_cut(teacher->config, survey.layers);
    Teacher shortened = *teacher;
    shortened.config = &config;
    shortened.max_length = MIN(teacher->max_length, TRIAL_LONGEST_ROW);
    request = sizing_request(&shortened, options, on_gpu);
    request.size = (ReplicaSize){0};
    sizes = fitting_sizes(&job);
    add_layout(&survey, sizes.items[0]);
    free(sizes.items);
    qsort(survey.layouts, (size_t)survey.count, sizeof *survey.layouts, compare_sizes);
    try_layouts(&survey, site, &shortened, options, &job);
    free(config.sublayers.items);
    return survey;
}
