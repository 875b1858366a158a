/* An estimate of a job's time, from its arithmetic and its traffic. docs/performance.md says how
 * near it comes on one GPU; its term for the links has not been checked against any. */
#ifndef LLMBATCH_CLI_TIME_ESTIMATE_H
#define LLMBATCH_CLI_TIME_ESTIMATE_H

#include "input_census.h"
#include "llmbatch/engine/memory_plan.h"

/* Each GPU's, a second. */
typedef struct {
    double flops, memory_speed, link_speed;
    int32_t replicas;
} Machine;

typedef struct {
    double seconds;
    double link_seconds; /* of those, the all-reduces that no arithmetic hides */
    double fp8_speedup;  /* that it takes FP8 layers to have */
} TimeEstimate;

TimeEstimate time_estimate(const ModelConfig *config, const MemoryPlan *plan, int64_t rows_at_once,
                           const Census *census, const Machine *machine);

#endif
