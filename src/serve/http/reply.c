/* What of http.h needs no library. */
#include <poll.h>

#include "http.h"
#include "llmbatch/base/json.h"

void http_refuse(HttpReply *reply, HttpStatus status, const char *message) {
    json_t *error = json_object();
    json_put(error, "message", json_string_lossy(text_of(message)));
    json_put(error, "code", json_integer(status));
    json_t *whole = json_object();
    json_put(whole, "error", error);
    reply->status = status;
    reply->content_type = "application/json";
    json_write(&reply->body, whole, JSON_COMPACT | JSON_ENSURE_ASCII);
    json_decref(whole);
}

bool http_client_has_left(const HttpRequest *request) {
    struct pollfd watch = {.fd = request->socket, .events = POLLRDHUP};
    return poll(&watch, 1, 0) > 0;
}
