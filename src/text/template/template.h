/* The Jinja language, set up as Transformers sets it up for chat templates.
 * A Template never changes, and threads share it. Errors begin with the template's line. */
#ifndef LLMBATCH_TEXT_TEMPLATE_TEMPLATE_H
#define LLMBATCH_TEXT_TEMPLATE_TEMPLATE_H

#include <time.h>

#include "llmbatch/base/json.h"
#include "llmbatch/text/tokenizer.h"

#define TEMPLATE_MAX_SOURCE MIB
#define TEMPLATE_MAX_NESTING 200 /* of blocks and brackets in the source */
#define TEMPLATE_MAX_DEPTH 1000  /* of blocks, expressions, macro calls and data while running */

typedef struct Template Template;

typedef struct {
    int64_t steps;  /* a step is one operation, or one on 16 bytes of a string */
    int64_t memory; /* bytes of all the values made */
    int64_t output; /* bytes */
} TemplateLimits;

#define TEMPLATE_LIMITS ((TemplateLimits){200 * 1000 * 1000, GIB, 256 * MIB})

typedef struct {
    const char *name;
    const json_t *value; /* NULL is none */
} TemplateVariable;

/* All borrowed and only read: not even a reference count changes. */
typedef struct {
    const TemplateVariable *variables;
    size_t variable_count;
    const json_t *fallbacks[2]; /* objects or NULL, searched in order for any other name */
    struct tm now;
    TemplateLimits limits;
} TemplateInput;

typedef enum { SPEAKER_OTHER, SPEAKER_ASSISTANT, SPEAKER_TOOL } Speaker;

/* What a loop printed while it stood at one message, which is any mapping with a "role". Where a
 * loop within prints another message, the outer one has a passage before it and one after. */
typedef struct {
    ByteRange range;
    int64_t turn; /* the same for the passages of one message */
    Speaker speaker;
} Passage;

/* Where the output came from. Text that a template keeps in a variable is traced to the place that
 * prints it. All zeros is empty. */
typedef struct {
    ARRAY(Passage) passages; /* in order, none empty */
    ByteRangeList marks;     /* the outermost {% generation %} blocks */
    int stray_mark_line;     /* of a block whose text went into a variable, or 0 */
} TemplateTrace;

Template *template_compile(Text source, Error *error);
void template_free(Template *template); /* accepts NULL */

/* Whether the source has a {% generation %} block. */
bool template_has_marks(const Template *template);

/* Replaces `output` and, unless it is NULL, `trace`. */
MUST_CHECK bool template_render(const Template *template, const TemplateInput *input,
                                Buffer *output, TemplateTrace *trace, Error *error);

void template_trace_free(TemplateTrace *trace);

#endif
