/* Where the server listens, and the file that tells its clients. */
#ifndef LLMBATCH_SERVE_ADDRESS_H
#define LLMBATCH_SERVE_ADDRESS_H

#include "llmbatch/base/error.h"

typedef struct {
    int socket;
    char *url; /* the caller frees it */
} Listener;

/* Port 0 takes a free one. Without a key, only a loopback address is allowed. */
MUST_CHECK bool address_listen(const char *host, int port, bool has_key, Listener *listener,
                               Error *error);

/* Removes what an earlier server left, and checks that the file could be written. */
MUST_CHECK bool address_file_clear(const char *path, Error *error);

/* The file appears whole. */
MUST_CHECK bool address_file_write(const char *path, const char *url, Error *error);

#endif
