/* A conversation as text, with the stretches that are scored. */
#ifndef LLMBATCH_INPUT_RENDERING_H
#define LLMBATCH_INPUT_RENDERING_H

#include "conversation.h"

/* Replaces `text` with what the model is given before it answers. */
MUST_CHECK bool rendering_of_prompt(const Conversation *chat, Buffer *text, Error *reason);

/* Replaces `text` with the whole chat, and `answers` with what is scored of it, in order. */
MUST_CHECK bool rendering_with_answers(const Conversation *chat, Buffer *text,
                                       ByteRangeList *answers, Error *reason);

/* Notes what the chat holds that neither rendering shows. */
void rendering_note_omissions(const Conversation *chat, Task task, RecordNotes *notes);

#endif
