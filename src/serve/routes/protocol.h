/* The ways in which clients ask for scores. Each reads a body into rows, and writes their scores
 * piece by piece, in the connection's thread. */
#ifndef LLMBATCH_SERVE_PROTOCOL_H
#define LLMBATCH_SERVE_PROTOCOL_H

#include "service.h"

typedef struct {
    HttpStatus status; /* HTTP_BAD_REQUEST, unless a reader knows better */
    Error error;
} Refusal;

/* How far a reply has come; all zeros at first. */
typedef struct {
    bool has_begun;
    size_t column, row;
    int32_t entry;
} ReplyCursor;

typedef struct {
    const char *content_type;
    /* Adds at least one row. After a failure too, the caller frees those that it has added. */
    bool (*read)(const Service *service, Text body, Request *request, Refusal *refusal);
    /* Appends a piece of the reply, and returns false after the last. */
    bool (*write)(const Service *service, const Request *request, ReplyCursor *cursor, Buffer *to);
} Protocol;

extern const Protocol completions_protocol;     /* vLLM's /v1/completions */
extern const Protocol vllm_generate_protocol;   /* its /inference/v1/generate */
extern const Protocol sglang_generate_protocol; /* SGLang's /generate */
extern const Protocol tensor_protocol;          /* ours, in safetensors */

/* Adds a row of that many tokens, none of them a target, or refuses it for its length. It keeps
 * `top_count` entries a target. The pointer lasts until the next row is added. */
Row *protocol_add_row(const Service *service, Request *request, int64_t token_count,
                      int32_t top_count, Refusal *refusal);

/* Sets a token of the latest row, or refuses it for an id that the model lacks. */
MUST_CHECK bool protocol_set_token(const Service *service, Request *request, int32_t position,
                                   int64_t id, Error *error);

#endif
