/* Takes the place of microhttpd.c in a build without that library. */
#include "http.h"

bool http_check_built(Error *error) {
    return FAIL(error,
                "this llmbatch was built without libmicrohttpd, which `serve` needs: install "
                "Debian's libmicrohttpd-dev or conda-forge's libmicrohttpd, and run make");
}

HttpServer *http_start(const HttpOptions *options, Error *error) {
    (void)options;
    REQUIRE(http_check_built(error));
    return NULL;
}

bool http_is_busy(HttpServer *server) {
    (void)server;
    return false;
}

void http_stop(HttpServer *server) {
    (void)server;
}
