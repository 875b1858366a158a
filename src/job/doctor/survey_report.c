#include <math.h>

#include "llmbatch/base/log.h"
#include "llmbatch/base/version.h"
#include "survey.h"

static const char *const task_names[TRIAL_TASKS] = {"scoring", "generating"};

static void describe_values(const Survey *survey, const SurveyedLayout *layout, Buffer *text) {
    if (!layout->is_first_of_its_shards && layout->has_same_bits) {
        buffer_printf(text, "the same bits");
    } else if (layout == survey->layouts && layout->has_same_bits) {
        buffer_printf(text, "the reference");
    } else {
        buffer_printf(text, "%s%.2g%% off", layout->has_same_bits ? "" : "OTHER BITS, ",
                      100 * layout->difference);
    }
}

void survey_describe(const Survey *survey, Buffer *text) {
    const GpuSpeeds *speeds = &survey->speeds;
    if (speeds->flops > 0) {
        buffer_printf(text,
                      "The estimates take --gpu-tflops %.4g --gpu-bandwidth %.4g --link-speed %.4g "
                      "--network-speed %.4g\n",
                      speeds->flops / 1e12, speeds->memory / 1e9, speeds->link / 1e9,
                      speeds->network / 1e9);
    }
    buffer_printf(text,
                  "llmbatch " LLMBATCH_VERSION
                  " ran %d of the %d layers of %s. In tokens a second:\n"
                  "  --tp --pp  replicas  loading      scoring     estimate   generating     "
                  "estimate  values\n",
                  survey->layers, survey->model_layers, survey->architecture);
    for (int32_t i = 0; i < survey->count; i++) {
        const SurveyedLayout *layout = &survey->layouts[i];
        buffer_printf(text, "  %4d %4d  %8d %6.1f s", layout->size.shards, layout->size.stages,
                      layout->replicas, layout->load_seconds);
        for (TrialTask task = 0; task < TRIAL_TASKS; task++) {
            double estimate = layout->estimated_rates[task];
            buffer_printf(text, " %12s %12s", readable_count(llround(layout->rates[task])).text,
                          estimate > 0 ? readable_count(llround(estimate)).text : "-");
        }
        buffer_printf(text, "  ");
        describe_values(survey, layout, text);
        buffer_printf(text, "\n");
    }
}

static json_t *layout_as_json(const SurveyedLayout *layout) {
    json_t *object = json_object();
    json_put(object, "tensor_parallel_size", json_integer(layout->size.shards));
    json_put(object, "pipeline_parallel_size", json_integer(layout->size.stages));
    json_put(object, "replicas", json_integer(layout->replicas));
    json_put(object, "load_seconds", json_real(layout->load_seconds));
    for (TrialTask task = 0; task < TRIAL_TASKS; task++) {
        double estimate = layout->estimated_rates[task];
        json_t *rates = json_object();
        json_put(rates, "tokens_per_s", json_real(layout->rates[task]));
        json_put(rates, "estimated_tokens_per_s", estimate > 0 ? json_real(estimate) : json_null());
        json_put(object, task_names[task], rates);
    }
    json_put(object, "same_bits", json_boolean(layout->has_same_bits));
    json_put(object, "difference",
             isfinite(layout->difference) ? json_real(layout->difference) : json_null());
    return object;
}

static json_t *speeds_as_json(const GpuSpeeds *speeds) {
    json_t *object = json_object();
    json_put(object, "gpu_tflops", json_real(speeds->flops / 1e12));
    json_put(object, "gpu_bandwidth", json_real(speeds->memory / 1e9));
    json_put(object, "link_speed", json_real(speeds->link / 1e9));
    json_put(object, "network_speed", json_real(speeds->network / 1e9));
    return object;
}

json_t *survey_as_json(const Survey *survey) {
    json_t *layouts = json_array();
    for (int32_t i = 0; i < survey->count; i++) {
        json_push(layouts, layout_as_json(&survey->layouts[i]));
    }
    json_t *object = json_object();
    json_put(object, "version", json_string(LLMBATCH_VERSION));
    json_put(object, "architecture", json_string(survey->architecture));
    json_put(object, "layers", json_integer(survey->model_layers));
    json_put(object, "layers_run", json_integer(survey->layers));
    json_put(object, "speeds",
             survey->speeds.flops > 0 ? speeds_as_json(&survey->speeds) : json_null());
    json_put(object, "layouts", layouts);
    return object;
}
