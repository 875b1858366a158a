#include "service.h"

#include "llmbatch/base/json.h"
#include "llmbatch/base/log.h"
#include "protocol.h"

/* How soon a waiting request learns that its client has hung up. */
static const double watch_seconds = 0.25;

/* A route has a protocol and is for POST, or a description and is for GET. */
typedef struct {
    const char *path;
    const Protocol *protocol;
    json_t *(*describe)(const Service *service);
    bool needs_no_key;
} Route;

/* A request for scores, from its body to the end of its reply. */
typedef struct {
    const Service *service;
    const Protocol *protocol;
    Request request;
    bool is_submitted;
    ReplyCursor cursor;
} Scoring;

static json_t *describe_health(const Service *service) {
    (void)service;
    return json_object();
}

static json_t *describe_models(const Service *service) {
    return json_pack("{s:s, s:[{s:o, s:s, s:s, s:i}]}", "object", "list", "data", "id",
                     json_string_lossy(text_of(service->model_name)), "object", "model", "owned_by",
                     "llmbatch", "max_model_len", service->longest_row);
}

static json_t *describe_model_info(const Service *service) {
    return json_pack("{s:o, s:b}", "model_path", json_string_lossy(text_of(service->model_name)),
                     "is_generation", false);
}

static json_t *describe_counts(const Service *service) {
    RouterCounts counts = router_counts(service->router);
    json_t *all = json_object();
    json_put(all, "queued_tokens", json_integer(counts.queued_tokens));
    json_put(all, "requests", json_integer(counts.requests));
    json_put(all, "withdrawn_requests", json_integer(counts.withdrawn_requests));
    json_put(all, "rows", json_integer(counts.rows));
    json_put(all, "targets", json_integer(counts.targets));
    json_put(all, "steps", json_integer(counts.work.steps));
    json_put(all, "fed_tokens", json_integer(counts.work.fed_tokens));
    json_put(all, "shared_tokens", json_integer(counts.work.shared_tokens));
    return all;
}

static const Route routes[] = {
    {"/score", .protocol = &tensor_protocol},
    {"/v1/completions", .protocol = &completions_protocol},
    {"/inference/v1/generate", .protocol = &vllm_generate_protocol},
    {"/generate", .protocol = &sglang_generate_protocol},
    {"/health", .describe = describe_health, .needs_no_key = true},
    {"/health_generate", .describe = describe_health, .needs_no_key = true},
    {"/v1/models", .describe = describe_models},
    {"/get_model_info", .describe = describe_model_info},
    {"/stats", .describe = describe_counts},
};

/* With or without a slash at its end. */
static const Route *find_route(const char *path) {
    Text name = text_of(path);
    name.size -= name.size > 0 && path[name.size - 1] == '/';
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        if (text_equal(name, text_of(routes[i].path))) {
            return &routes[i];
        }
    }
    return NULL;
}

/* In a time that does not tell how much of it was right. */
static bool is_the_key(Text key, Text given) {
    volatile size_t difference = key.size ^ given.size;
    for (size_t i = 0; i < given.size; i++) {
        difference |= (unsigned char)(given.data[i] ^ key.data[i % key.size]);
    }
    return difference == 0;
}

static void refuse_path(HttpReply *reply) {
    Buffer message = {0};
    for (size_t i = 0; i < COUNT_OF(routes); i++) {
        buffer_printf(&message, "%s%s", i == 0 ? "this server only scores; its routes are " : ", ",
                      routes[i].path);
    }
    http_refuse(reply, HTTP_NOT_FOUND, message.data);
    buffer_free(&message);
}

void service_screen(void *context, const HttpRequest *request, HttpReply *reply) {
    Service *service = context;
    const Route *route = find_route(request->path);
    const char *method = route && route->protocol ? "POST" : "GET";
    bool needs_key = service->key && !(route && route->needs_no_key);
    Phase phase = atomic_load(&service->phase);
    if (needs_key && !is_the_key(text_of(service->key), request->key)) {
        http_refuse(reply, HTTP_UNAUTHORIZED,
                    "the key is missing or wrong; send it as a bearer token, or as the password of "
                    "basic authentication");
    } else if (!route) {
        refuse_path(reply);
    } else if (strcmp(request->method, method) != 0) {
        reply->allowed_method = method;
        http_refuse(reply, HTTP_METHOD_NOT_ALLOWED,
                    route->protocol ? "this route takes POST" : "this route takes GET");
    } else if (phase != PHASE_SERVING) {
        http_refuse(reply, HTTP_UNAVAILABLE,
                    phase == PHASE_LOADING ? "the model is loading" : "the server is stopping");
    }
}

static bool write_scores(void *state, Buffer *body) {
    Scoring *scoring = state;
    return scoring->protocol->write(scoring->service, &scoring->request, &scoring->cursor, body);
}

/* Scores count against the queue until they are sent, so its limit bounds the server's memory. */
static void release_scoring(void *state) {
    Scoring *scoring = state;
    Request *request = &scoring->request;
    if (scoring->is_submitted) {
        router_dismiss(scoring->service->router, request);
    }
    for (size_t i = 0; i < request->rows.count; i++) {
        row_clear(&request->rows.items[i]);
    }
    free(request->rows.items);
    free(scoring);
}

static bool submit(Scoring *scoring, Refusal *refusal) {
    scoring->is_submitted = router_submit(scoring->service->router, &scoring->request);
    refusal->status = HTTP_UNAVAILABLE;
    return scoring->is_submitted ||
           FAIL(&refusal->error,
                "the queue has no room for %s more tokens; try again, or raise --max-queued-tokens",
                readable_count(scoring->request.token_count).text);
}

static bool check_scores(const Request *request, Refusal *refusal) {
    for (size_t i = 0; i < request->rows.count; i++) {
        SequenceState state = request->rows.items[i].sequence.state;
        if (state != SEQUENCE_COMPLETE) {
            REQUIRE(state == SEQUENCE_NOT_FINITE);
            refusal->status = HTTP_UNPROCESSABLE;
            return FAIL(&refusal->error, "the model gave a NaN or infinite logit in row %zu", i);
        }
    }
    return true;
}

static void score(const Service *service, const Protocol *protocol, const HttpRequest *request,
                  HttpReply *reply) {
    Scoring *scoring = NEW(Scoring);
    *scoring = (Scoring){.service = service, .protocol = protocol};
    reply->state = scoring;
    reply->release = release_scoring;
    Refusal refusal = {.status = HTTP_BAD_REQUEST};
    bool ok = protocol->read(service, request->body, &scoring->request, &refusal) &&
              submit(scoring, &refusal);
    while (ok && !router_await(service->router, &scoring->request, watch_seconds)) {
        if (http_client_has_left(request)) {
            return;
        }
    }
    if (ok && check_scores(&scoring->request, &refusal)) {
        reply->status = HTTP_OK;
        reply->content_type = protocol->content_type;
        reply->write_more = write_scores;
    } else {
        http_refuse(reply, refusal.status, refusal.error.message);
    }
}

void service_answer(void *context, const HttpRequest *request, HttpReply *reply) {
    const Service *service = context;
    const Route *route = find_route(request->path);
    if (route->protocol) {
        score(service, route->protocol, request, reply);
        return;
    }
    json_t *description = route->describe(service);
    REQUIRE(description);
    reply->status = HTTP_OK;
    reply->content_type = "application/json";
    json_write(&reply->body, description, JSON_COMPACT);
    json_decref(description);
}
