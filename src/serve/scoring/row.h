/* A row that a client wants scored, and its scores. One thread at a time holds it: its request's,
 * the router's, a relay's or a leader's. */
#ifndef LLMBATCH_SERVE_ROW_H
#define LLMBATCH_SERVE_ROW_H

#include "llmbatch/engine/sequence.h"

/* Each is [targets, its width], of float but for the two that say otherwise. */
typedef enum {
    SCORE_LOGPROB,
    SCORE_ENTROPY,
    SCORE_TAIL_LOGPROB, /* outside the replica's best entries, however few the row keeps */
    SCORE_RANK,         /* int32_t, from 1; one past those entries for a token outside them */
    SCORE_LOG_NORMALIZER,
    SCORE_TOP_IDS, /* int32_t */
    SCORE_TOP_LOGPROBS,
    SCORE_QUERY_LOGPROBS,
    SCORE_COLUMN_COUNT,
} ScoreColumn;

enum { SCORE_BYTES = 4 };

typedef struct {
    int32_t token_count, target_count;
    int32_t top_count, temperature_count, query_count;
} RowShape;

/* What a replica has done since it gave back the row before. */
typedef struct {
    int64_t steps, fed_tokens, shared_tokens;
} ReplicaWork;

typedef struct Row {
    Sequence sequence; /* first, so that the engine's pointer is the row's */
    RowShape shape;
    int32_t *tokens;
    bool *is_target;
    TokenList query_ids;   /* [targets, query_count], with NO_TOKEN for none */
    int32_t common_tokens; /* with which its request's next row starts too */

    char *scores; /* the columns, one after another; whole only if the sequence is complete */
    int32_t scored_count;
    ReplicaWork work;

    /* These mean something on rank 0 only. */
    struct Request *request;
    int32_t replica, load;
    struct Row *original; /* of the copy in another rank */
} Row;

/* With room for its tokens, none of them a target. */
Row row_create(RowShape shape);
void row_clear(Row *row);

int32_t score_width(RowShape shape, ScoreColumn column);
size_t row_score_bytes(const Row *row);

/* The first of a target's entries in a column. */
void *row_scores(const Row *row, ScoreColumn column, int32_t target);

#endif
