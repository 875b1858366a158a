/* The chat that a record holds, in any of its shapes, as a template takes it. */
#ifndef LLMBATCH_INPUT_CONVERSATION_H
#define LLMBATCH_INPUT_CONVERSATION_H

#include "fields.h"
#include "llmbatch/text/chat.h"

typedef struct {
    /* Set by the caller. */
    bool regenerate; /* leave the final answer among the unused fields */
    bool keep_parts; /* the template reads content that is a list of parts */

    json_t *messages;
    json_t *tools;          /* or NULL */
    json_t *variables;      /* the record's chat_template_kwargs over the job's, or NULL */
    bool has_answer;        /* so the record is scored, unless --task says otherwise */
    size_t completion_turn; /* the first message of the `completion` field; 0 if there is none */
} Conversation;

/* For the shapes messages, conversations, prompt and instruction. Call conversation_free() whatever
 * the result. */
MUST_CHECK bool conversation_read(Conversation *chat, Fields *fields, const json_t *variables,
                                  Error *reason);
void conversation_free(Conversation *chat);

/* Fails if the template passes over a turn whose role is not one of the usual ones. */
MUST_CHECK bool conversation_check_roles(const ChatTemplate *template, ChatRequest request,
                                         Error *reason);

/* Which of `completion` and `response` goes with the record's prompt; it may be absent. */
Field conversation_completion_field(const Fields *fields);

/* The assistant's turns among the first `count` messages. */
size_t conversation_count_answers(const Conversation *chat, size_t count);

#endif
