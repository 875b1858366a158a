/* The step loop of a replica. Its first worker, the leader, schedules and sends each step to the
 * others, so that no two workers can ever disagree about a batch. */
#ifndef LLMBATCH_ENGINE_ENGINE_H
#define LLMBATCH_ENGINE_ENGINE_H

#include "llmbatch/backend/backend.h"
#include "llmbatch/engine/scheduler.h"

typedef struct {
    const Backend *backend;
    Device *device;
    Group *shards, *stages; /* its stage's shards, and its shard of every stage */
    ForwardPass *pass;
    void (*swap)(void *model, const Step *step); /* makes the step's moves */
    /* The residual, from any earlier stage and to any later one. */
    void (*receive)(void *model, const Step *step);
    void (*send)(void *model, const Step *step);
    void *model;
    const Blueprint *blueprint;
    SchedulerOptions options;
} Engine;

/* One distribution, laid out as a row of StepResults. It lasts for the call. */
typedef struct {
    int32_t position;
    TargetSummary summary;
    bool is_forced; /* by a thinking budget, so the token was not drawn */
    const int32_t *top_ids, *draw_ids, *query_ids;
    const float *logprobs, *draw_logprobs, *log_normalizers, *query_logprobs;
} Target;

/* The leader's hooks; all are called from its thread. */
typedef struct {
    void *context;
    SequenceSupply *supply;
    /* Gets a sequence's targets in order. Returning true stops the sequence there. */
    bool (*take_target)(void *context, Sequence *sequence, const Target *target);
    /* Gives a sequence back, with its final state. Every one that was supplied comes back. */
    void (*release)(void *context, Sequence *sequence);
    /* After each step has ended, for statistics. */
    void (*count_step)(void *context, const ScheduledStep *step);
} EngineClient;

/* Collective: the leader, which is the first shard of the last stage, calls the first and the
 * others the second. They return when the supply is spent. After a failure the process must
 * end. */
MUST_CHECK bool engine_lead(const Engine *engine, const EngineClient *client, Error *error);
MUST_CHECK bool engine_follow(const Engine *engine, Error *error);

#endif
