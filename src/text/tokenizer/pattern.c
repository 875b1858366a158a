#include "pattern.h"

#include <pthread.h>

#include "characters.h"

static void start_oniguruma(void) {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    REQUIRE(onig_initialize(encodings, 1) == ONIG_NORMAL);
}

static bool oniguruma_failed(int status, OnigErrorInfo *detail, const char *what, Error *error) {
    OnigUChar cause[ONIG_MAX_ERROR_MESSAGE_LEN];
    (void)onig_error_code_to_str(cause, status, detail);
    return FAIL(error, "%s: %s", what, (const char *)cause);
}

void pattern_set_literal(Pattern *pattern, Text literal) {
    pattern->kind = PATTERN_LITERAL;
    buffer_append_text(&pattern->literal, literal);
}

bool pattern_set_regex(Pattern *pattern, Text source, Error *error) {
    pattern->match_word = word_matcher_for(source);
    if (pattern->match_word) {
        pattern->kind = PATTERN_WORD;
        return true;
    }
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    REQUIRE(pthread_once(&once, start_oniguruma) == 0);
    pattern->kind = PATTERN_REGEX;
    const OnigUChar *start = (const OnigUChar *)source.data;
    OnigErrorInfo detail = {0};
    int status = onig_new(&pattern->regex, start, start + source.size, ONIG_OPTION_NONE,
                          ONIG_ENCODING_UTF8, ONIG_SYNTAX_DEFAULT, &detail);
    return status == ONIG_NORMAL ||
           oniguruma_failed(status, &detail, "the pattern is not valid", error);
}

void pattern_free(Pattern *pattern) {
    buffer_free(&pattern->literal);
    onig_free(pattern->regex);
}

/* Oniguruma may be too old to know a character, so it searches a copy that has old ones instead. */
static Text with_stand_ins(Text text, Buffer *copy) {
    buffer_truncate(copy, 0);
    for (size_t at = 0; at < text.size;) {
        Character character = character_at(text.data + at);
        int32_t stand_in = character.size < 3 ? character.code : character_stand_in(character.code);
        if (stand_in != character.code) {
            if (copy->size == 0) {
                buffer_append_text(copy, text);
            }
            REQUIRE(utf8proc_encode_char(stand_in, (uint8_t *)copy->data + at) == character.size);
        }
        at += character.size;
    }
    return copy->size > 0 ? buffer_text(copy) : text;
}

void pattern_search_start(PatternSearch *search, const Pattern *pattern, Text text) {
    search->pattern = pattern;
    search->text = text;
    search->next = 0;
    search->matched = search->failed = false;
    if (pattern->kind == PATTERN_REGEX) {
        search->text = with_stand_ins(text, &search->with_stand_ins);
        search->region = search->region ? search->region : onig_region_new();
        REQUIRE(search->region);
    }
}

static bool find_literal(Text text, size_t from, Text literal, ByteRange *match) {
    const char *found = memmem(text.data + from, text.size - from, literal.data, literal.size);
    if (found) {
        match->start = (size_t)(found - text.data);
        match->end = match->start + literal.size;
    }
    return found != NULL;
}

static bool find_digit(Text text, size_t from, ByteRange *match) {
    while (from < text.size) {
        Character character = character_at(text.data + from);
        if (character_is_digit(character.code)) {
            *match = (ByteRange){from, from + character.size};
            return true;
        }
        from += character.size;
    }
    return false;
}

static bool find_regex(PatternSearch *search, size_t from, ByteRange *match, Error *error) {
    const OnigUChar *start = (const OnigUChar *)search->text.data;
    const OnigUChar *end = start + search->text.size;
    int status = onig_search(search->pattern->regex, start, end, start + from, end, search->region,
                             ONIG_OPTION_NONE);
    if (status < 0) {
        search->failed = status != ONIG_MISMATCH;
        return search->failed &&
               oniguruma_failed(status, NULL, "the tokenizer's pattern failed on the text", error);
    }
    /* \K in a look-behind can put the start before the last match. */
    match->end = MAX((size_t)search->region->end[0], from);
    match->start = MAX((size_t)search->region->beg[0], from);
    match->start = MIN(match->start, match->end);
    if (search->matched && match->end == search->next) {
        /* An empty match right after another does not count. */
        return from < search->text.size &&
               find_regex(search, from + character_at(search->text.data + from).size, match, error);
    }
    return true;
}

bool pattern_search_next(PatternSearch *search, ByteRange *match, Error *error) {
    const Pattern *pattern = search->pattern;
    bool found = false;
    switch (pattern->kind) {
    case PATTERN_LITERAL:
        found = find_literal(search->text, search->next, buffer_text(&pattern->literal), match);
        break;
    case PATTERN_DIGIT:
        found = find_digit(search->text, search->next, match);
        break;
    case PATTERN_WORD:
        found = search->next < search->text.size;
        if (found) {
            *match = (ByteRange){search->next, pattern->match_word(search->text, search->next)};
        }
        break;
    case PATTERN_REGEX:
        found = find_regex(search, search->next, match, error);
        break;
    }
    if (found) {
        search->next = match->end;
        search->matched = true;
    }
    return found;
}

void pattern_search_free(PatternSearch *search) {
    buffer_free(&search->with_stand_ins);
    if (search->region) {
        onig_region_free(search->region, 1);
    }
}
