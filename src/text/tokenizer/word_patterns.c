#include "word_patterns.h"

#include "characters.h"

/* The character classes in the patterns. */
enum {
    LETTER = 1 << 0,   /* \p{L} */
    NUMBER = 1 << 1,   /* \p{N} */
    SPACE = 1 << 2,    /* \s */
    OTHER = 1 << 3,    /* [^\s\p{L}\p{N}] */
    LINE_END = 1 << 4, /* [\r\n] */
    SLASH = 1 << 5,
    UPPER = 1 << 6, /* [\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}] */
    LOWER = 1 << 7, /* [\p{Ll}\p{Lm}\p{Lo}\p{M}] */
};

/* A character's classes, of which the end of the text has none, and where it ends. */
typedef struct {
    unsigned classes;
    size_t end;
} Seen;

static unsigned classes_beyond_ascii(int32_t code) {
    switch (character_category(code)) {
    case UTF8PROC_CATEGORY_LU:
    case UTF8PROC_CATEGORY_LT:
        return LETTER | UPPER;
    case UTF8PROC_CATEGORY_LL:
        return LETTER | LOWER;
    case UTF8PROC_CATEGORY_LM:
    case UTF8PROC_CATEGORY_LO:
        return LETTER | UPPER | LOWER;
    case UTF8PROC_CATEGORY_MN:
    case UTF8PROC_CATEGORY_MC:
    case UTF8PROC_CATEGORY_ME:
        return OTHER | UPPER | LOWER;
    case UTF8PROC_CATEGORY_ND:
    case UTF8PROC_CATEGORY_NL:
    case UTF8PROC_CATEGORY_NO:
        return NUMBER;
    default:
        return character_is_space(code) ? SPACE : OTHER;
    }
}

static inline unsigned classes_of(int32_t code) {
    if (code >= 'a' && code <= 'z') {
        return LETTER | LOWER;
    }
    if (code >= 'A' && code <= 'Z') {
        return LETTER | UPPER;
    }
    if (code >= 0x80) {
        return classes_beyond_ascii(code);
    }
    if (code == ' ' || (code >= '\t' && code <= '\r')) {
        return code == '\n' || code == '\r' ? SPACE | LINE_END : SPACE;
    }
    if (code >= '0' && code <= '9') {
        return NUMBER;
    }
    return code == '/' ? OTHER | SLASH : OTHER;
}

static inline Seen see(Text text, size_t at) {
    if (at == text.size) {
        return (Seen){0, at};
    }
    Character character = character_at(text.data + at);
    return (Seen){classes_of(character.code), at + character.size};
}

static size_t run_end(Text text, size_t at, unsigned classes) {
    for (Seen seen = see(text, at); seen.classes & classes; seen = see(text, at)) {
        at = seen.end;
    }
    return at;
}

/* Each function below matches the pattern in its comment, and returns `at` if it does not match. */

/* 's|'t|'re|'ve|'m|'ll|'d */
static size_t match_contraction(Text text, size_t at, bool any_case) {
    static const char *const endings[] = {"s", "t", "re", "ve", "m", "ll", "d"};
    if (text.data[at] != '\'') {
        return at;
    }
    Text rest = {text.data + at + 1, text.size - at - 1};
    if (any_case && text_starts_with(rest, text_of("\xc5\xbf"))) { /* U+017F, a long s */
        return at + 3;
    }
    char folded[2] = {0};
    for (size_t i = 0; i < MIN(rest.size, sizeof folded); i++) {
        folded[i] = (char)(rest.data[i] | (any_case ? 'a' - 'A' : 0));
    }
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (text_starts_with((Text){folded, sizeof folded}, text_of(endings[i]))) {
            return at + 1 + strlen(endings[i]);
        }
    }
    return at;
}

/* \s+(?!\S)|\s+ and, with `to_line_end`, \s*[\r\n]+ before them */
static size_t match_spaces(Text text, size_t at, bool to_line_end) {
    size_t line_end = at;
    size_t last = at;
    size_t end = at;
    for (Seen seen = see(text, end); seen.classes & SPACE; seen = see(text, end)) {
        last = end;
        end = seen.end;
        line_end = seen.classes & LINE_END ? end : line_end;
    }
    if (to_line_end && line_end > at) {
        return line_end;
    }
    return end < text.size && last > at ? last : end;
}

/* " "?[^\s\p{L}\p{N}]+TRAILING*|\s*[\r\n]+|\s+(?!\S)|\s+ */
static size_t match_signs_or_spaces(Text text, size_t at, unsigned trailing) {
    size_t start = at + (text.data[at] == ' ');
    size_t end = run_end(text, start, OTHER);
    return end > start ? run_end(text, end, trailing) : match_spaces(text, at, true);
}

/* [^\r\n\p{L}\p{N}]? */
static size_t match_lead(Seen first, size_t at) {
    return first.classes & (LINE_END | LETTER | NUMBER) ? at : first.end;
}

/* UPPER*LOWER+ */
static size_t match_capitalized(Text text, size_t at) {
    size_t fallback = at; /* after the last character that is in both classes */
    Seen seen = see(text, at);
    for (; seen.classes & UPPER; seen = see(text, seen.end)) {
        fallback = seen.classes & LOWER ? seen.end : fallback;
    }
    return seen.classes & LOWER ? run_end(text, seen.end, LOWER) : fallback;
}

static size_t match_gpt2(Text text, size_t at) {
    size_t end = match_contraction(text, at, false);
    if (end > at) {
        return end;
    }
    Seen first = see(text, at + (text.data[at] == ' '));
    unsigned kind = first.classes & (LETTER | NUMBER | OTHER);
    return kind ? run_end(text, first.end, kind) : match_spaces(text, at, false);
}

static size_t match_with_numbers(Text text, size_t at, int most_digits) {
    size_t end = match_contraction(text, at, true);
    if (end > at) {
        return end;
    }
    Seen seen = see(text, at);
    for (int digits = 0; digits < most_digits && seen.classes & NUMBER; digits++) {
        end = seen.end;
        seen = see(text, end);
    }
    if (end > at) {
        return end;
    }
    size_t start = match_lead(seen, at);
    end = run_end(text, start, LETTER);
    return end > start ? end : match_signs_or_spaces(text, at, LINE_END);
}

static size_t match_llama3(Text text, size_t at) {
    return match_with_numbers(text, at, 3);
}

static size_t match_qwen2(Text text, size_t at) {
    return match_with_numbers(text, at, 1);
}

static size_t match_tekken(Text text, size_t at) {
    Seen first = see(text, at);
    if (first.classes & NUMBER) {
        return first.end;
    }
    size_t start = match_lead(first, at);
    size_t end = match_capitalized(text, start);
    if (end > start) {
        return end;
    }
    if (first.classes & LOWER) { /* a mark that leads no word is a word itself */
        return first.end;
    }
    end = run_end(text, start, UPPER);
    return end > start ? end : match_signs_or_spaces(text, at, LINE_END | SLASH);
}

WordMatcher *word_matcher_for(Text source) {
    static const struct {
        const char *source;
        WordMatcher *match;
    } known[] = {{WORDS_OF_GPT2, match_gpt2},
                 {WORDS_OF_LLAMA3, match_llama3},
                 {WORDS_OF_QWEN2, match_qwen2},
                 {WORDS_OF_TEKKEN, match_tekken}};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (text_equal(source, text_of(known[i].source))) {
            return known[i].match;
        }
    }
    return NULL;
}
