/* The chat that a record holds, in any of its shapes, as a template takes it. */
#ifndef LLMBATCH_INPUT_CONVERSATION_H
#define LLMBATCH_INPUT_CONVERSATION_H

#include "fields.h"
#include "message.h"

/* Where the answer to a chat starts. */
typedef enum {
    ENDING_NEW_TURN,  /* after the generation prompt */
    ENDING_OPEN_TURN, /* within the last message */
    ENDING_BARE,      /* after the last message, with no generation prompt */
} Ending;

typedef struct {
    /* Set by the caller. The rules have a template. */
    const ExampleRules *rules;
    Dialect *dialects; /* two, for chats without tools and with them, learnt when first needed */

    MessageReader reader;
    json_t *messages;
    json_t *tools;          /* or NULL */
    json_t *variables;      /* the record's chat_template_kwargs and documents over the job's */
    bool has_answer;        /* so the record is scored, unless --task says otherwise */
    Ending ending;          /* without an answer */
    size_t completion_turn; /* the first message of the field that answers; 0 if there is none */
    json_t *prefill;        /* that message as far as the prompt began it, or NULL */
} Conversation;

/* For the shapes messages, conversations, prompt and instruction. Call conversation_free() whatever
 * the result. */
MUST_CHECK bool conversation_read(Conversation *chat, Fields *fields, Error *reason);
void conversation_free(Conversation *chat);

#endif
