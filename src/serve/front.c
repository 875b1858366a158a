#include "front.h"

#include "llmbatch/base/log.h"
#include "llmbatch/base/pulse.h"
#include "llmbatch/base/thread.h"
#include "llmbatch/cluster/supervisor.h"
#include "llmbatch/job/sizing.h"

static const double tick_seconds = 0.02;

static void begin_serving(Front *front) {
    const Options *options = front->options;
    Service *service = &front->service;
    int32_t longest = 0;
    while ((longest = router_longest_row(service->router)) == 0) {
        sleep_seconds(tick_seconds);
    }
    service->longest_row = (int32_t)MIN(longest, service->max_request_tokens);
    atomic_store(&service->phase, PHASE_SERVING);
    Error error;
    if (options->address_file &&
        !address_file_write(options->address_file, front->listener.url, &error)) {
        supervisor_fail(EXIT_FAILED, "", &error);
    }
    log_info("serving %s at %s, %s: rows of up to %s tokens, with %d logprobs", service->model_name,
             front->listener.url, service->key ? "with a key" : "without a key",
             readable_count(service->longest_row).text, service->report.top_count);
}

static void *run_front(void *argument) {
    Front *front = argument;
    begin_serving(front);
    while (atomic_load(&front->service.phase) == PHASE_SERVING || http_is_busy(front->http)) {
        sleep_seconds(tick_seconds);
    }
    http_stop(front->http);
    router_close(front->service.router);
    return NULL;
}

/* Field by field, since the supervisor may be reading the phase. */
static void describe_service(Service *service, const Options *options, const Teacher *teacher) {
    service->key = options->api_key;
    service->model_name = options->served_model_name ? options->served_model_name : options->model;
    service->vocab_size = teacher->vocab_size;
    if (teacher->tokenizer) {
        service->tokenizer_size = tokenizer_size(teacher->tokenizer);
        service->vocabulary_hash = tokenizer_vocabulary_hash(teacher->tokenizer);
    }
    service->report = sizing_request(teacher, options, false).report;
    service->stored_type = sizing_target_format(teacher, options).stored_type;
    service->max_request_tokens = MIN(options->max_request_tokens, options->max_queued_tokens);
    service->token_limit_option = options->max_queued_tokens < options->max_request_tokens
                                      ? "--max-queued-tokens"
                                      : "--max-request-tokens";
}

bool front_open(Front *front, const Options *options, const Teacher *teacher, uint64_t model_hash,
                const Layout *layout, int32_t workers_each, Error *error) {
    /* The file comes second, so that a server started twice leaves the first one's alone. */
    if (!address_listen(options->host, (int)options->port, options->api_key != NULL,
                        &front->listener, error) ||
        (options->address_file && !address_file_clear(options->address_file, error))) {
        return false;
    }
    front->options = options;
    Service *service = &front->service;
    describe_service(service, options, teacher);
    service->model_hash = model_hash;
    int32_t replicas = (int32_t)layout->workers.count / workers_each;
    service->router =
        router_create(replicas, options->max_queued_tokens, !options->no_prefix_sharing);
    HttpOptions http = {.listener = front->listener.socket,
                        .max_body_bytes = options->max_request_bytes,
                        .client_timeout = options->client_timeout,
                        .context = service,
                        .screen = service_screen,
                        .answer = service_answer};
    front->http = http_start(&http, error);
    if (!front->http) {
        return false;
    }
    for (int32_t replica = 0; replica < replicas; replica++) {
        WorkerAddress leader = layout->workers.items[(ptrdiff_t)replica * workers_each].address;
        if (leader.rank != 0) {
            ARRAY_PUSH(&front->relays, relay_to_leader(service->router, replica, leader));
        }
    }
    front->thread = thread_start("front", run_front, front);
    return true;
}

bool front_wind_down(Front *front) {
    Phase phase = PHASE_SERVING;
    if (atomic_compare_exchange_strong(&front->service.phase, &phase, PHASE_STOPPING)) {
        log_info("stopping once the running requests are answered");
    }
    return phase != PHASE_LOADING;
}

void front_close(Front *front) {
    PulseState before = pulse_enter(PULSE_RESTING);
    thread_join(front->thread);
    pulse_enter(before);
    for (size_t i = 0; i < front->relays.count; i++) {
        relay_finish(front->relays.items[i]);
    }
    RouterCounts counts = router_counts(front->service.router);
    log_info("scored %s target%s for %s request%s", readable_count(counts.targets).text,
             plural(counts.targets), readable_count(counts.requests).text, plural(counts.requests));
    router_free(front->service.router);
    free(front->relays.items);
    free(front->listener.url);
}
