/* Learns what a template puts around an answer, by rendering a small stand-in for a chat:
 * a question, an answer, and the question again with the generation prompt. The same text follows
 * both questions. After that comes, the first time, the answer's passage, and then the prompt. */
#ifndef LLMBATCH_TEXT_CHAT_STAND_IN_H
#define LLMBATCH_TEXT_CHAT_STAND_IN_H

#include "chat_private.h"

/* All zeros to begin with. The texts lie in `rendering`, which the caller frees. */
typedef struct {
    Buffer rendering;
    Text prompt;  /* what the model is given before it answers, less what the question printed */
    Text lead;    /* in the answer's passage, before the answer */
    Text trailer; /* in the answer's passage, after the answer */
    bool mixes_turns; /* the question was printed in a passage of the assistant's */
} StandIn;

/* The question is a user's or, with `after_tool`, the chat's first call of a tool and its results;
 * the chat must then have one. */
MUST_CHECK bool chat_render_stand_in(const ChatTemplate *chat, const NamedTemplate *picked,
                                     const ChatRequest *request, bool after_tool, StandIn *stand_in,
                                     Error *error);

/* The index of the first message from `start` on with that role, or the number of messages. */
size_t chat_find_role(const json_t *messages, size_t start, const char *role);

#endif
