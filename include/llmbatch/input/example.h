/* From a record of any shape to tokens, targets and sampling settings.
 * A parser belongs to one thread; several may share one ExampleRules. */
#ifndef LLMBATCH_INPUT_EXAMPLE_H
#define LLMBATCH_INPUT_EXAMPLE_H

#include "llmbatch/input/notes.h"
#include "llmbatch/input/records.h"
#include "llmbatch/text/chat.h"

/* Rises with each release that makes other rows of the same records. A manifest records it. */
enum { INPUT_REVISION = 1 };

typedef enum { TASK_AUTO, TASK_SCORE, TASK_GENERATE } Task;

/* What a record may set for itself. */
typedef struct {
    int64_t max_tokens;
    double temperature, top_p, min_p;
    int64_t top_k; /* 0: off */
    int64_t seed;
    int64_t completions; /* -n */
    json_t *stop;        /* an array of non-empty strings, or NULL */
    double presence_penalty, frequency_penalty, repetition_penalty;
    int64_t min_tokens;
    int64_t thinking_budget; /* or NO_THINKING_BUDGET */
} GenerationSettings;

enum { MAX_COMPLETIONS = 4096, NO_THINKING_BUDGET = -1 };

#define NO_THINK_MARKS "the model has no token such as <think>; --reasoning-config names its marks"

typedef struct {
    int32_t id;
    float bias;
} TokenBias;

/* The thread that feeds the device tries every stop string and token of a row at each of its
 * tokens. */
enum { MAX_STOP_STRINGS = 256, MAX_STOP_STRING_BYTES = 1024, MAX_STOP_TOKENS = 1024 };

/* A record beyond these is a reject, before any memory is spent on it. */
enum { MAX_RECORD_DEPTH = 128, MAX_RECORD_VALUES = 8000000 };

/* Everything is borrowed, must outlive the parsers, and is only read. */
typedef struct {
    const Tokenizer *tokenizer;   /* NULL: only rows of token ids can be used */
    const ChatTemplate *chat;     /* NULL: chats are rejects */
    const json_t *chat_variables; /* --chat-template-kwargs, or NULL */
    const json_t *fields;         /* --field, as an object {KEY: NAME}, or NULL */
    struct tm date;
    Task task;
    bool target_all, prompts_are_chat, regenerate, truncate;
    bool split_long, split_packed, preference;
    int32_t split_overlap;
    /* For a folder that was begun without these checks: a --field that cannot be obeyed is only
     * noted, and stop strings have no limit. */
    bool is_lenient;
    bool has_think_marks; /* so a thinking budget can be kept */
    int32_t query_count;  /* --query-ids */
    int32_t vocab_size;
    int32_t max_length;
    GenerationSettings generation;
} ExampleRules;

/* One sequence for the model: a completion of the example's prompt, or a stretch of its tokens. */
typedef struct {
    int64_t start; /* in the example's tokens */
    int32_t length, prompt_length;
    int32_t sample;
    bool truncated;
    /* A window or a packed sequence began this far into the tokens that it was cut from. */
    bool is_piece;
    int64_t token_offset;
    const char *answer; /* of a preference pair, "chosen" or "rejected"; else NULL */
} ExampleRow;

typedef ARRAY(ExampleRow) ExampleRowList;

/* Owns all that it points to, and shares none of it, so it may move to another thread. */
typedef struct {
    Task task;         /* score or generate */
    const char *shape; /* a static name for counting, such as "prompt+completion" */
    TokenList tokens;  /* at least one, each below vocab_size */
    /* For each token, whether its distribution is stored; never a row's first. A row to score has
     * at least one. */
    bool *is_target;
    /* At least one, by sample. Those that generate all have all the tokens, and those to score lie
     * one after another. */
    ExampleRowList rows;
    int32_t prompt_length; /* before it was cut into rows */
    bool truncated;        /* any of them */
    bool raw_prompt;       /* a string prompt to generate from, which met no chat template */
    bool continues_turn;   /* the last of `messages` is left open, and the answer goes on in it */
    /* To generate: max_tokens is at least 1 and fits in max_length. To score: one completion. */
    GenerationSettings generation;
    /* [targets of all its rows, the rules' query_count], with -1 for none; or NULL. */
    int32_t *query_ids;
    ARRAY(TokenBias) biases; /* ascending by id */
    bool has_stop_tokens;    /* of its own, though they may be none */
    TokenList stop_tokens;
    json_t *id; /* or NULL */
    /* For a chat to generate from, what its template was given; else, and where absent, NULL. */
    json_t *messages, *tools, *chat_variables;
    json_t *extra; /* an object of the fields not used */
    RecordNotes notes;
} Example;

static inline int32_t example_given_targets(const Example *example, const ExampleRow *row) {
    int32_t count = 0;
    for (int32_t i = 0; i < row->length; i++) {
        count += example->is_target[row->start + i];
    }
    return count;
}

typedef struct ExampleParser ExampleParser;

/* Refuses rules that no record could meet, such as a --field with an unknown key. */
ExampleParser *example_parser_create(const ExampleRules *rules, Error *error);
void example_parser_free(ExampleParser *parser); /* accepts NULL */

/* False means a reject: `reason` says why, and `example` holds nothing. */
MUST_CHECK bool example_parse(ExampleParser *parser, const Record *record, Example *example,
                              Error *reason);

/* Releases what the example holds and leaves it all zeros. */
void example_clear(Example *example);

#endif
