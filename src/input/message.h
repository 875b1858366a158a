/* The turns of a chat, from the spellings of datasets to the one that the template reads. */
#ifndef LLMBATCH_INPUT_MESSAGE_H
#define LLMBATCH_INPUT_MESSAGE_H

#include "dialect.h"

/* A new reference. */
json_t *message_create(const char *role, Text content);

typedef struct {
    const Dialect *dialect;
    const json_t *tools; /* or NULL */
    /* Set by messages_read(). The flags hold for all the lists of one chat. */
    size_t last_start;      /* the first turn of the last message */
    bool has_foreign_calls; /* given other than in `tool_calls` */
    bool has_marked_parts;  /* a part of a content has a weight, which only a message can have */
} MessageReader;

/* Appends a list of turns, with role and content or ShareGPT's from and value, to `messages`.
 * Several turns may become one message. `name` is the list's, for the reason. */
MUST_CHECK bool messages_read(MessageReader *reader, const json_t *turns, const char *name,
                              json_t *messages, Error *reason);

/* Whether the role is none of system, user, assistant and tool. */
bool message_has_rare_role(const json_t *message);

/* What its marks, such as `loss` and `weight`, ask of training. */
typedef enum { WEIGHT_UNSET, WEIGHT_ONE, WEIGHT_OTHER, WEIGHT_ZERO } Weight;

Weight message_weight(const json_t *message);

#endif
