/* Telling from a file's first bytes how its records are laid out, or what else it is. */
#ifndef LLMBATCH_INPUT_FRAMING_H
#define LLMBATCH_INPUT_FRAMING_H

#include "llmbatch/base/buffer.h"
#include "llmbatch/base/error.h"

typedef enum { RECORDS_IN_LINES, RECORDS_IN_ARRAY } RecordFraming;

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static inline bool is_json_space(char byte) {
    return byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t';
}

/* Fails, naming the format and the way out, if `head` starts neither JSON Lines nor an array. */
MUST_CHECK bool record_framing_detect(const char *path, Text head, RecordFraming *framing,
                                      Error *error);

#endif
