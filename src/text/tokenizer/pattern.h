/* What a step looks for in text. Threads share a Pattern; a PatternSearch belongs to one. */
#ifndef LLMBATCH_TOKENIZER_PATTERN_H
#define LLMBATCH_TOKENIZER_PATTERN_H

#include <oniguruma.h>

#include "llmbatch/text/tokenizer.h"
#include "word_patterns.h"

typedef enum { PATTERN_LITERAL, PATTERN_DIGIT, PATTERN_WORD, PATTERN_REGEX } PatternKind;

typedef struct {
    PatternKind kind;
    Buffer literal;
    WordMatcher *match_word;
    OnigRegex regex;
} Pattern;

/* All zeros is ready for pattern_search_start(). */
typedef struct {
    const Pattern *pattern;
    Text text;
    size_t next;  /* where the search goes on */
    bool matched; /* whether a match ended there */
    bool failed;  /* whether the error is set */
    Buffer with_stand_ins;
    OnigRegion *region;
} PatternSearch;

/* Both fill a zeroed pattern. A literal is not empty. */
void pattern_set_literal(Pattern *pattern, Text literal);
MUST_CHECK bool pattern_set_regex(Pattern *pattern, Text source, Error *error);
void pattern_free(Pattern *pattern);

/* `text` is valid UTF-8. */
void pattern_search_start(PatternSearch *search, const Pattern *pattern, Text text);

/* Gives the matches in order; false after the last, and when the search has `failed`. */
MUST_CHECK bool pattern_search_next(PatternSearch *search, ByteRange *match, Error *error);
void pattern_search_free(PatternSearch *search);

#endif
