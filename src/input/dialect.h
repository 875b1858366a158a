/* How a chat template wants a chat spelled, and what it leaves out. Templates do not say, so this
 * is learnt from what they make of small chats. */
#ifndef LLMBATCH_INPUT_DIALECT_H
#define LLMBATCH_INPUT_DIALECT_H

#include "llmbatch/input/example.h"

typedef enum {
    ARGUMENTS_AS_GIVEN, /* it prints them as they are, or not at all */
    ARGUMENTS_AS_OBJECT,
    ARGUMENTS_AS_STRING,
} ArgumentForm;

typedef struct {
    bool is_learnt;
    bool reads_parts; /* content that is a list of parts */
    bool hides_tools, hides_documents, hides_calls;
    bool hides_answer_reasoning, hides_call_reasoning; /* in a turn without calls, and with */
    bool wants_bare_tools; /* schemas without {"type": "function", "function": ...} around them */
    ArgumentForm arguments;
    bool prints_argument_string;     /* as it is, so that it need not be JSON */
    bool wants_null_content;         /* beside calls */
    bool wants_ids, wants_short_ids; /* on calls and their results; of CALL_ID_LENGTH characters */
    const char *reasoning_key;       /* the member of a message that it reads, or NULL */
    bool wants_thinking_part;        /* in place of such a member */
} Dialect;

/* What Mistral's templates demand. */
enum { CALL_ID_LENGTH = 9 };

/* The names that a message's reasoning goes by. */
enum { REASONING_KEY_COUNT = 3 };
extern const char *const reasoning_keys[REASONING_KEY_COUNT];

/* For chats with tools or for those without, since a model may have a template for each. */
Dialect dialect_learn(const ExampleRules *rules, bool with_tools);

#endif
