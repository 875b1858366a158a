#include "think_marks.h"

#define START_KEY "reasoning_start_str"
#define END_KEY "reasoning_end_str"

typedef struct {
    const char *opening, *closing;
    const char *forced_closing; /* NULL: the closing */
} Spelling;

/* A model has one of these if its opening starts with a token that is a whole tag. */
static const Spelling usual_spellings[] = {
    {"<think>", "</think>", NULL},
    {"[THINK]", "[/THINK]", NULL},
    {"<seed:think>", "</seed:think>", NULL},
    {"<|channel>", "<channel|>", NULL},
    {"<|channel|>analysis<|message|>", "<|end|>",
     "<|end|><|start|>assistant<|channel|>final<|message|>"},
};

static bool encode_mark(const Teacher *teacher, Encoder *encoder, const char *text, size_t most,
                        TokenList *ids, Error *error) {
    if (!encoder_encode(encoder, text_of(text), false, ids, NULL, error)) {
        return false;
    }
    for (size_t i = 0; i < ids->count; i++) {
        if (ids->items[i] >= teacher->vocab_size) {
            return FAIL(error, "'%s' has token %d, which the model lacks", text, ids->items[i]);
        }
    }
    return (ids->count > 0 && ids->count <= most) ||
           FAIL(error, "'%s' has %zu tokens, and may have 1 to %zu", text, ids->count, most);
}

static Spelling find_usual(const Teacher *teacher, Encoder *encoder) {
    Spelling found = {0};
    TokenList ids = {0};
    for (size_t i = 0; !found.opening && i < COUNT_OF(usual_spellings); i++) {
        const char *opening = usual_spellings[i].opening;
        Text tag = {opening, strcspn(opening, ">]") + 1};
        Error unusable;
        if (encode_mark(teacher, encoder, opening, MAX_MARK_TOKENS, &ids, &unusable) &&
            text_equal(tokenizer_token_bytes(teacher->tokenizer, ids.items[0]), tag)) {
            found = usual_spellings[i];
        }
    }
    free(ids.items);
    return found;
}

/* An end such as "Time is up.</think>" is what to force, and its tag alone still ends a block. */
static bool apply_config(const json_t *config, Spelling *spelling, Error *error) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach ((json_t *)config, key, value) {
        const char *text = json_text(value).data;
        if ((strcmp(key, START_KEY) != 0 && strcmp(key, END_KEY) != 0) || !*text) {
            return FAIL(error, "it takes " START_KEY " and " END_KEY ", as non-empty strings");
        }
        if (strcmp(key, START_KEY) == 0) {
            spelling->opening = text;
            continue;
        }
        spelling->closing = spelling->forced_closing = text;
        for (size_t i = COUNT_OF(usual_spellings); i-- > 0;) {
            const char *tag = usual_spellings[i].closing;
            spelling->closing = strstr(text, tag) ? tag : spelling->closing;
        }
    }
    return (spelling->opening && spelling->closing) ||
           FAIL(error, "this model needs both " START_KEY " and " END_KEY);
}

static bool encode_marks(Teacher *teacher, Encoder *encoder, Spelling spelling, Error *error) {
    ThinkMarks *marks = teacher->think_marks = NEW(ThinkMarks);
    const char *forced = spelling.forced_closing ? spelling.forced_closing : spelling.closing;
    return encode_mark(teacher, encoder, spelling.opening, MAX_MARK_TOKENS, &marks->opening,
                       error) &&
           encode_mark(teacher, encoder, spelling.closing, MAX_MARK_TOKENS, &marks->closing,
                       error) &&
           encode_mark(teacher, encoder, forced, INT32_MAX, &marks->forced_closing, error);
}

bool think_marks_load(Teacher *teacher, const Options *options, Error *error) {
    bool is_wanted = options->generation.thinking_budget != NO_THINKING_BUDGET;
    if (!teacher->tokenizer) {
        return (!is_wanted && !options->reasoning_config) ||
               FAIL(error, "a thinking budget needs the model's tokenizer.json");
    }
    Encoder *encoder = encoder_create(teacher->tokenizer);
    Spelling spelling = find_usual(teacher, encoder);
    bool ok = true;
    if (options->reasoning_config) {
        ok = (apply_config(options->reasoning_config, &spelling, error) &&
              encode_marks(teacher, encoder, spelling, error)) ||
             FAIL_WITHIN(error, "--reasoning-config");
    } else if (!spelling.opening || !encode_marks(teacher, encoder, spelling, error)) {
        think_marks_free(teacher->think_marks);
        teacher->think_marks = NULL;
        ok = !is_wanted || FAIL(error, "--thinking-token-budget: " NO_THINK_MARKS);
    }
    encoder_free(encoder);
    return ok;
}

void think_marks_free(ThinkMarks *marks) {
    if (marks) {
        free(marks->opening.items);
        free(marks->closing.items);
        free(marks->forced_closing.items);
        free(marks);
    }
}
