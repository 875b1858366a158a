/* What loading, rendering and the search for answers share. */
#ifndef LLMBATCH_TEXT_CHAT_PRIVATE_H
#define LLMBATCH_TEXT_CHAT_PRIVATE_H

#include "llmbatch/text/chat.h"
#include "template/template.h"

/* One of a model's templates. All zeros where it has none of that name. */
typedef struct {
    char *name;         /* for messages */
    Template *template; /* NULL if it does not compile, and then `failure` says why */
    char *failure;
} NamedTemplate;

struct ChatTemplate {
    NamedTemplate standard, tool_use;
    json_t *special_tokens;
    TemplateLimits limits;
    uint64_t hash;
};

/* The template that renders the request; it has compiled. */
const NamedTemplate *chat_pick_template(const ChatTemplate *chat, const ChatRequest *request,
                                        Error *error);

/* chat_render() with that template; `trace` may be NULL. */
MUST_CHECK bool chat_render_traced(const ChatTemplate *chat, const NamedTemplate *picked,
                                   const ChatRequest *request, Buffer *text, TemplateTrace *trace,
                                   Error *error);

#endif
