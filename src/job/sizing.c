#include "llmbatch/job/sizing.h"

TargetFormat sizing_target_format(const Teacher *teacher, const Options *options) {
    return (TargetFormat){
        .vocab_size = teacher->vocab_size,
        .top_count = (int32_t)MIN(options->logprobs, teacher->vocab_size),
        .stored_type = options->store == STORE_FLOAT32 ? TYPE_FLOAT32 : TYPE_FLOAT16,
        .mass = options->mass,
        .draw_count = (int32_t)options->draws,
        .temperatures = options->kd_temperatures,
        .has_origins = options->after != NULL,
        .query_count = (int32_t)options->query_ids,
    };
}

PlanRequest sizing_request(const Teacher *teacher, const Options *options, bool on_gpu) {
    return (PlanRequest){
        .config = teacher->config,
        .on_gpu = on_gpu,
        .weight_type = on_gpu ? teacher->gpu_type : teacher->config->weight_type,
        .activation_type = on_gpu ? teacher->gpu_type : TYPE_FLOAT32,
        .report = {.top_count = sizing_target_format(teacher, options).top_count,
                   .draw_count = (int32_t)options->draws,
                   .temperatures = options->kd_temperatures,
                   .query_count = (int32_t)options->query_ids},
        .max_length = teacher->max_length,
        .size = {(int32_t)options->tensor_parallel_size, (int32_t)options->pipeline_parallel_size},
        .max_rows = (int32_t)options->max_num_seqs,
        .max_step_tokens = (int32_t)options->max_num_batched_tokens,
        .max_cache_bytes = options->kv_cache_memory_bytes,
        .memory_utilization = options->gpu_memory_utilization,
    };
}
