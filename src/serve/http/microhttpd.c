/* http.h by GNU libmicrohttpd, which calls handle() for a request's head, for each piece of its
 * body, and once more at its end. */
#include <microhttpd.h>
#include <stdatomic.h>
#include <strings.h>
#include <sys/resource.h>

#include "http.h"
#include "llmbatch/base/log.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/base/thread.h"

enum { MAX_CONNECTIONS = 4096 };
/* The bodies in memory may add up to this many of the largest. */
enum { BODIES_AT_ONCE = 16 };

/* It bounds a request's head, and a chunk of the reply. */
static const size_t connection_bytes = 128 * KIB;
static const size_t piece_bytes = 64 * KIB;
/* jansson's parser recurses, 2,048 deep at most. */
static const size_t stack_bytes = 2 * MIB;
/* The library drops a silent client. This drops one that trickles, and so holds memory for ever. */
static const double least_bytes_per_second = 256 * KIB;

struct HttpServer {
    HttpOptions options;
    struct MHD_Daemon *daemon;
    atomic_int_fast64_t body_bytes;
    atomic_int busy_count;
};

typedef struct {
    HttpServer *server;
    bool passed_screen;
    Buffer body;
    double deadline; /* of the body or the reply. Each byte that moves adds to it */
    HttpReply reply;
    size_t sent; /* of reply.body */
} Exchange;

bool http_check_built(Error *error) {
    (void)error;
    return true;
}

static void start_transfer(Exchange *exchange) {
    exchange->deadline = clock_seconds() + (double)exchange->server->options.client_timeout;
}

static bool keeps_pace(Exchange *exchange, size_t bytes) {
    exchange->deadline += (double)bytes / least_bytes_per_second;
    return clock_seconds() <= exchange->deadline;
}

static ssize_t read_reply(void *context, uint64_t position, char *to, size_t room) {
    (void)position;
    Exchange *exchange = context;
    HttpReply *reply = &exchange->reply;
    if (exchange->sent == reply->body.size) {
        exchange->sent = 0;
        buffer_truncate(&reply->body, 0);
        while (reply->write_more && reply->body.size < piece_bytes) {
            if (!reply->write_more(reply->state, &reply->body)) {
                reply->write_more = NULL;
            }
        }
    }
    size_t size = MIN(room, reply->body.size - exchange->sent);
    if (size == 0) {
        return MHD_CONTENT_READER_END_OF_STREAM;
    }
    memcpy(to, reply->body.data + exchange->sent, size);
    exchange->sent += size;
    return keeps_pace(exchange, size) ? (ssize_t)size : MHD_CONTENT_READER_END_WITH_ERROR;
}

static bool add_header_if(bool wanted, struct MHD_Response *response, const char *name,
                          const char *value) {
    return !wanted || MHD_add_response_header(response, name, value) == MHD_YES;
}

static enum MHD_Result send_reply(Exchange *exchange, struct MHD_Connection *connection) {
    const HttpReply *reply = &exchange->reply;
    uint64_t size = reply->write_more ? MHD_SIZE_UNKNOWN : reply->body.size;
    struct MHD_Response *response =
        MHD_create_response_from_callback(size, piece_bytes, read_reply, exchange, NULL);
    if (!response) {
        return MHD_NO;
    }
    start_transfer(exchange);
    HttpStatus status = reply->status;
    bool ok = add_header_if(true, response, "Content-Type", reply->content_type) &&
              add_header_if(status == HTTP_UNAUTHORIZED, response, "WWW-Authenticate", "Bearer") &&
              add_header_if(status == HTTP_METHOD_NOT_ALLOWED, response, "Allow",
                            reply->allowed_method) &&
              add_header_if(status == HTTP_UNAVAILABLE, response, "Retry-After", "1") &&
              MHD_queue_response(connection, status, response) == MHD_YES;
    MHD_destroy_response(response);
    return ok ? MHD_YES : MHD_NO;
}

static void drop_body(Exchange *exchange) {
    atomic_fetch_sub(&exchange->server->body_bytes, (int64_t)exchange->body.size);
    buffer_free(&exchange->body);
}

static void refuse_size(Exchange *exchange) {
    char *message = string_format("the request has more than the %s bytes of --max-request-bytes",
                                  readable_count(exchange->server->options.max_body_bytes).text);
    http_refuse(&exchange->reply, HTTP_TOO_LARGE, message);
    free(message);
}

/* The body of a refused request is read to no end, since few clients listen while they send. It
 * earns no time, so even an endless one ends. */
static bool take_piece(Exchange *exchange, Text piece) {
    if (exchange->reply.status != 0) {
        return keeps_pace(exchange, 0);
    }
    int64_t most = exchange->server->options.max_body_bytes;
    int64_t others = atomic_fetch_add(&exchange->server->body_bytes, (int64_t)piece.size);
    buffer_append_text(&exchange->body, piece);
    if ((int64_t)exchange->body.size > most) {
        refuse_size(exchange);
        drop_body(exchange);
    } else if (others > BODIES_AT_ONCE * most) {
        http_refuse(&exchange->reply, HTTP_UNAVAILABLE,
                    "the server holds too many bytes of requests; try again");
        drop_body(exchange);
    }
    return keeps_pace(exchange, piece.size);
}

static void screen(Exchange *exchange, struct MHD_Connection *connection, HttpRequest *request) {
    static const char scheme[] = "Bearer ";
    const char *header = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Authorization");
    char *password = NULL;
    char *user = MHD_basic_auth_get_username_password(connection, &password);
    bool is_bearer = header && strncasecmp(header, scheme, strlen(scheme)) == 0;
    request->key = text_of(is_bearer ? header + strlen(scheme) : password ? password : "");

    HttpServer *server = exchange->server;
    /* Counted first, or the server could be found idle just after the screen has let it pass. */
    atomic_fetch_add(&server->busy_count, 1);
    server->options.screen(server->options.context, request, &exchange->reply);
    exchange->passed_screen = exchange->reply.status == 0;
    atomic_fetch_sub(&server->busy_count, !exchange->passed_screen);
    MHD_free(user);
    MHD_free(password);
}

static enum MHD_Result take_head(Exchange *exchange, struct MHD_Connection *connection,
                                 HttpRequest *request) {
    start_transfer(exchange);
    screen(exchange, connection, request);
    const char *length = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
    if (!length || strtoll(length, NULL, 10) <= exchange->server->options.max_body_bytes) {
        return MHD_YES;
    }
    if (exchange->passed_screen) {
        refuse_size(exchange);
    }
    return send_reply(exchange, connection);
}

static enum MHD_Result handle(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *piece,
                              size_t *piece_size, void **state) {
    (void)version;
    HttpServer *server = context;
    Exchange *exchange = *state;
    HttpRequest request = {
        .method = method,
        .path = path,
        .socket =
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd};
    if (!exchange) {
        *state = exchange = NEW(Exchange);
        exchange->server = server;
        return take_head(exchange, connection, &request);
    }
    if (*piece_size > 0) {
        bool ok = take_piece(exchange, (Text){piece, *piece_size});
        *piece_size = 0;
        return ok ? MHD_YES : MHD_NO;
    }
    if (exchange->reply.status == 0) {
        request.body = buffer_text(&exchange->body);
        server->options.answer(server->options.context, &request, &exchange->reply);
        drop_body(exchange);
    }
    return exchange->reply.status != 0 ? send_reply(exchange, connection) : MHD_NO;
}

static void end_exchange(void *context, struct MHD_Connection *connection, void **state,
                         enum MHD_RequestTerminationCode cause) {
    (void)connection;
    (void)cause;
    HttpServer *server = context;
    Exchange *exchange = *state;
    if (!exchange) {
        return;
    }
    if (exchange->reply.release) {
        exchange->reply.release(exchange->reply.state);
    }
    buffer_free(&exchange->reply.body);
    drop_body(exchange);
    atomic_fetch_sub(&server->busy_count, exchange->passed_screen);
    free(exchange);
    *state = NULL;
}

/* Clients get at most half of the descriptors, so that MPI and CUDA never lack one. */
static unsigned make_room_for_connections(void) {
    struct rlimit files;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = MAX(files.rlim_cur, MIN(files.rlim_max, 2 * MAX_CONNECTIONS));
    REQUIRE(setrlimit(RLIMIT_NOFILE, &files) == 0);
    return (unsigned)MIN(files.rlim_cur / 2, MAX_CONNECTIONS);
}

HttpServer *http_start(const HttpOptions *options, Error *error) {
    HttpServer *server = NEW(HttpServer);
    server->options = *options;
    struct MHD_OptionItem settings[] = {
        {MHD_OPTION_LISTEN_SOCKET, options->listener, NULL},
        {MHD_OPTION_CONNECTION_LIMIT, make_room_for_connections(), NULL},
        {MHD_OPTION_CONNECTION_TIMEOUT, options->client_timeout, NULL},
        {MHD_OPTION_CONNECTION_MEMORY_LIMIT, (intptr_t)connection_bytes, NULL},
        {MHD_OPTION_THREAD_STACK_SIZE, (intptr_t)stack_bytes, NULL},
        {MHD_OPTION_END, 0, NULL},
    };
    server->daemon =
        MHD_start_daemon(MHD_USE_THREAD_PER_CONNECTION | MHD_USE_POLL_INTERNAL_THREAD | MHD_USE_ITC,
                         0, NULL, NULL, handle, server, MHD_OPTION_ARRAY, settings,
                         MHD_OPTION_NOTIFY_COMPLETED, end_exchange, server, MHD_OPTION_END);
    if (!server->daemon) {
        error_set_errno(error, "cannot start the HTTP server");
        free(server);
        return NULL;
    }
    return server;
}

bool http_is_busy(HttpServer *server) {
    return atomic_load(&server->busy_count) > 0;
}

void http_stop(HttpServer *server) {
    MHD_stop_daemon(server->daemon);
    free(server);
}
