/* HTTP, with a thread for each connection, so a handler may wait for as long as its work takes.
 * This hides the library, and keeps what a client can cost within bounds. */
#ifndef LLMBATCH_SERVE_HTTP_H
#define LLMBATCH_SERVE_HTTP_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

typedef enum {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_NOT_FOUND = 404,
    HTTP_METHOD_NOT_ALLOWED = 405,
    HTTP_TOO_LARGE = 413,
    HTTP_UNPROCESSABLE = 422,
    HTTP_UNAVAILABLE = 503, /* the one that is worth trying again */
} HttpStatus;

/* It lasts for the handler's call. */
typedef struct {
    const char *method, *path;
    Text key;  /* a bearer token, or the password of basic authentication; empty without either */
    Text body; /* for `answer` only */
    int socket;
} HttpRequest;

/* It comes to a handler all zeros. */
typedef struct {
    HttpStatus status;
    const char *content_type;
    const char *allowed_method; /* with HTTP_METHOD_NOT_ALLOWED */
    Buffer body;
    /* For a body that is made as the client takes it; else NULL. Appends a piece, and returns false
     * after the last. */
    bool (*write_more)(void *state, Buffer *body);
    void (*release)(void *state); /* or NULL. It is called however the exchange ends */
    void *state;
} HttpReply;

/* Makes the reply an error, in the JSON that OpenAI's clients expect. */
void http_refuse(HttpReply *reply, HttpStatus status, const char *message);

bool http_client_has_left(const HttpRequest *request);

typedef struct {
    int listener; /* a listening socket, which the server takes over */
    int64_t max_body_bytes;
    int64_t client_timeout; /* seconds */
    void *context;
    /* Sees the request before its body is read, and refuses it or leaves the reply as it is. */
    void (*screen)(void *context, const HttpRequest *request, HttpReply *reply);
    /* To drop the connection, it leaves the status at 0. */
    void (*answer)(void *context, const HttpRequest *request, HttpReply *reply);
} HttpOptions;

typedef struct HttpServer HttpServer;

/* Fails in a build without the library, where none of the functions below may be called. */
MUST_CHECK bool http_check_built(Error *error);

HttpServer *http_start(const HttpOptions *options, Error *error);

/* Whether any request that passed the screen has not yet had its whole reply. */
bool http_is_busy(HttpServer *server);

/* Drops every connection, waits for the handlers, and frees the server. */
void http_stop(HttpServer *server);

#endif
