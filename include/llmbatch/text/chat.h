/* A model's chat template, rendered as Transformers' apply_chat_template() renders it.
 * A ChatTemplate never changes, and threads share it. */
#ifndef LLMBATCH_TEXT_CHAT_H
#define LLMBATCH_TEXT_CHAT_H

#include <time.h>

#include "llmbatch/base/json.h"
#include "llmbatch/text/tokenizer.h"

typedef struct ChatTemplate ChatTemplate;

/* All borrowed, and only read. */
typedef struct {
    const json_t *messages;
    const json_t *tools;     /* or NULL */
    const json_t *variables; /* an object of further variables, or NULL */
    bool add_generation_prompt;
    struct tm now; /* for strftime_now */
} ChatRequest;

/* Loads the file `override_path` or, if that is NULL, the model's own template. Sets `*chat` to
 * NULL where the model has none. A model's own template that does not compile fails each rendering
 * instead of the load, so that jobs without chats still run. */
MUST_CHECK bool chat_template_load(const char *model_directory, const char *override_path,
                                   ChatTemplate **chat, Error *error);
void chat_template_free(ChatTemplate *chat); /* accepts NULL */

/* Of the source and the special tokens that it can print. */
uint64_t chat_template_hash(const ChatTemplate *chat);

/* Replaces `text` with the rendering. */
MUST_CHECK bool chat_render(const ChatTemplate *chat, const ChatRequest *request, Buffer *text,
                            Error *error);

/* The same, but ends within the last message, as with Transformers' continue_final_message. */
MUST_CHECK bool chat_render_open(const ChatTemplate *chat, const ChatRequest *request, Buffer *text,
                                 Error *error);

/* As chat_render(), and replaces `answers` with the assistant's turns in `text`, in order: each
 * from after its header through the special token that closes it. */
MUST_CHECK bool chat_render_answers(const ChatTemplate *chat, const ChatRequest *request,
                                    const Tokenizer *tokenizer, Buffer *text,
                                    ByteRangeList *answers, Error *error);

/* False for anything but a message with that role. */
bool chat_has_role(const json_t *message, const char *role);

#endif
