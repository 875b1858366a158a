#include "address.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"
#include "llmbatch/cluster/world.h"

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} Address;

static const char url_scheme[] = "http://";

static bool is_loopback(const Address *address) {
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static bool is_wildcard(const Address *address) {
    return address->any.sa_family == AF_INET ? address->v4.sin_addr.s_addr == htonl(INADDR_ANY)
                                             : IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr);
}

static in_port_t *port_of(Address *address) {
    return address->any.sa_family == AF_INET ? &address->v4.sin_port : &address->v6.sin6_port;
}

static bool resolve(const char *host, Address *address, socklen_t *size, Error *error) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM};
    struct addrinfo *found = NULL;
    int code = getaddrinfo(host, NULL, &hints, &found);
    if (code != 0) {
        return FAIL(error, "--host %s is no address: %s", host, gai_strerror(code));
    }
    *size = MIN(found->ai_addrlen, (socklen_t)sizeof *address);
    memcpy(address, found->ai_addr, *size);
    freeaddrinfo(found);
    return true;
}

static char *format_url(const char *host, Address *address) {
    const char *name = is_wildcard(address) ? world_host(world_rank()) : host;
    bool has_colons = strchr(name, ':') != NULL;
    return string_format("%s%s%s%s:%d", url_scheme, has_colons ? "[" : "", name,
                         has_colons ? "]" : "", ntohs(*port_of(address)));
}

bool address_listen(const char *host, int port, bool has_key, Listener *listener, Error *error) {
    Address address = {0};
    socklen_t size = 0;
    if (!resolve(host, &address, &size, error)) {
        return false;
    }
    if (!has_key && !is_loopback(&address)) {
        return FAIL(error,
                    "other machines can reach --host %s, so it needs a key: set LLMBATCH_API_KEY",
                    host);
    }
    *port_of(&address) = htons((uint16_t)port);
    /* Or a restart would have to wait a minute for the connections of the server before. */
    const int reuses = 1;
    int descriptor = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (descriptor < 0 ||
        setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &reuses, sizeof reuses) != 0 ||
        bind(descriptor, &address.any, size) != 0 || listen(descriptor, SOMAXCONN) != 0 ||
        getsockname(descriptor, &address.any, &size) != 0) {
        error_set_errno(error, "cannot listen on port %d of %s", port, host);
        if (descriptor >= 0) {
            (void)close(descriptor); /* nothing was written */
        }
        return false;
    }
    *listener = (Listener){.socket = descriptor, .url = format_url(host, &address)};
    return true;
}

/* Returns the name of a new file beside `path`. The caller frees it. */
static char *write_draft(const char *path, const char *url, Error *error) {
    char *draft = string_format("%s.%jd.tmp", path, (intmax_t)getpid());
    FILE *file = fopen(draft, "wxe");
    bool ok = file && fprintf(file, "%s\n", url) > 0;
    if (file && fclose(file) == 0 && ok) {
        return draft;
    }
    error_set_errno(error, "cannot write %s", path);
    if (file) {
        (void)unlink(draft); /* the first failure is the one to tell */
    }
    free(draft);
    return NULL;
}

/* So that a slip of the hand destroys no file of the user's. */
static bool check_replaceable(const char *path, Error *error) {
    struct stat status;
    if (lstat(path, &status) != 0) {
        return errno == ENOENT || FAIL_ERRNO(error, "cannot examine %s", path);
    }
    Buffer content = {0};
    bool is_small_file = S_ISREG(status.st_mode) && status.st_size <= KIB;
    if (is_small_file && !file_read(path, &content, error)) {
        buffer_free(&content);
        return false;
    }
    bool ok = is_small_file &&
              (content.size == 0 || text_starts_with(buffer_text(&content), text_of(url_scheme)));
    buffer_free(&content);
    return ok || FAIL(error, "--address-file %s exists and holds no address; name another", path);
}

bool address_file_clear(const char *path, Error *error) {
    char *draft = check_replaceable(path, error) ? write_draft(path, "", error) : NULL;
    bool ok = draft && ((unlink(draft) == 0 && (unlink(path) == 0 || errno == ENOENT)) ||
                        FAIL_ERRNO(error, "cannot remove %s", path));
    free(draft);
    return ok;
}

bool address_file_write(const char *path, const char *url, Error *error) {
    char *draft = write_draft(path, url, error);
    bool ok = draft && (rename(draft, path) == 0 || FAIL_ERRNO(error, "cannot write %s", path));
    free(draft);
    return ok;
}
