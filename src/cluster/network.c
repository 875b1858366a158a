#include "llmbatch/cluster/network.h"

#include <arpa/inet.h>
#include <glob.h>
#include <ifaddrs.h>
#include <net/if.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/memory.h"

/* Each of its ports has a folder in sysfs, with a file that starts with its rate. */
typedef struct {
    const char *marks; /* a pattern for an entry in each such folder */
    const char *rate, *state, *active;
    double unit; /* of the rate, in bytes a second */
} PortKind;

static const PortKind port_kinds[] = {
    {"sys/class/infiniband/*/ports/*/rate", "rate", "state", "4: ACTIVE", 1e9 / 8},
    /* A bridge, a bond or a container's veth has a speed too, but no device. */
    {"sys/class/net/*/device", "speed", "operstate", "up", 1e6 / 8},
};

void network_describe(Buffer *text) {
    struct ifaddrs *interfaces = NULL;
    size_t start = text->size;
    if (getifaddrs(&interfaces) == 0) {
        for (const struct ifaddrs *next = interfaces; next; next = next->ifa_next) {
            const struct sockaddr *socket = next->ifa_addr;
            if (!socket || !(next->ifa_flags & IFF_UP)) {
                continue;
            }
            const void *address =
                socket->sa_family == AF_INET
                    ? (const void *)&((const struct sockaddr_in *)socket)->sin_addr
                    : (const void *)&((const struct sockaddr_in6 *)socket)->sin6_addr;
            char name[INET6_ADDRSTRLEN];
            if (inet_ntop(socket->sa_family, address, name, sizeof name)) {
                buffer_printf(text, "%s%s %s", text->size > start ? ", " : "", next->ifa_name,
                              name);
            }
        }
        freeifaddrs(interfaces);
    }
    if (text->size == start) {
        buffer_printf(text, "none");
    }
}

static bool read_beside(const char *mark, const char *name, Buffer *content) {
    char *path = string_format("%.*s%s", (int)(path_name(mark) - mark), mark, name);
    Error unused;
    bool ok = file_read(path, content, &unused);
    free(path);
    return ok;
}

/* Not above 0 for a port that is down or does not say. */
static double port_speed(const PortKind *kind, const char *mark) {
    Buffer content = {0};
    bool has_rate = read_beside(mark, kind->state, &content) &&
                    text_starts_with(buffer_text(&content), text_of(kind->active)) &&
                    read_beside(mark, kind->rate, &content);
    double speed = has_rate ? strtod(buffer_text(&content).data, NULL) * kind->unit : 0;
    buffer_free(&content);
    return speed;
}

/* Slower ports beside them are for storage or management. */
static double fastest_ports(const char *root, const PortKind *kind) {
    char *pattern = path_join(root, kind->marks);
    glob_t marks = {0};
    bool has_any = glob(pattern, GLOB_NOSORT, NULL, &marks) == 0;
    double fastest = 0;
    double sum = 0;
    for (size_t i = 0; has_any && i < marks.gl_pathc; i++) {
        double speed = port_speed(kind, marks.gl_pathv[i]);
        if (speed >= fastest) {
            sum = speed > fastest ? speed : sum + speed;
            fastest = speed;
        }
    }
    globfree(&marks);
    free(pattern);
    return sum;
}

double network_speed(const char *root) {
    double speed = 0;
    for (size_t i = 0; speed == 0 && i < COUNT_OF(port_kinds); i++) {
        speed = fastest_ports(root, &port_kinds[i]);
    }
    return speed;
}
