/* What the server offers, and its answer to each route. Connections' threads share it. */
#ifndef LLMBATCH_SERVE_SERVICE_H
#define LLMBATCH_SERVE_SERVICE_H

#include <stdatomic.h>

#include "../http/http.h"
#include "../scoring/router.h"

typedef enum { PHASE_LOADING, PHASE_SERVING, PHASE_STOPPING } Phase;

/* It borrows what it points to. Once it is serving, only the phase changes. */
typedef struct {
    _Atomic(Phase) phase;
    const char *key; /* or NULL */
    const char *model_name;
    uint64_t model_hash;
    uint64_t vocabulary_hash;
    int32_t tokenizer_size; /* 0 without a tokenizer */
    int32_t vocab_size, longest_row;
    Report report;
    NumberType stored_type;
    int64_t max_request_tokens;
    const char *token_limit_option; /* that set it */
    Router *router;
} Service;

/* The handlers of HttpOptions, whose context is a Service. */
void service_screen(void *context, const HttpRequest *request, HttpReply *reply);
void service_answer(void *context, const HttpRequest *request, HttpReply *reply);

#endif
