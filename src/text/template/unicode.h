/* Python's view of a string, on UTF-8: positions count characters. */
#ifndef LLMBATCH_TEXT_TEMPLATE_UNICODE_H
#define LLMBATCH_TEXT_TEMPLATE_UNICODE_H

#include "run.h"

#define NOT_FOUND SIZE_MAX

typedef enum { STRIP_LEFT = 1, STRIP_RIGHT = 2, STRIP_BOTH = 3 } StripSides;

typedef enum {
    CASE_LOWER,
    CASE_UPPER,
    CASE_CAPITALIZED,
    CASE_TITLE,       /* str.title(): a word starts after anything but a letter */
    CASE_JINJA_TITLE, /* the filter: a word starts after a space, a hyphen or a bracket */
} LetterCase;

static inline Text jinja_part(Text text, size_t start, size_t end) {
    return (Text){text.data + start, end - start};
}

static inline bool jinja_text_is(Text text, const char *string) {
    return (text.size == 0 || text.data[0] == string[0]) && text_equal(text, text_of(string));
}

static inline bool jinja_ends_with(Text text, Text suffix) {
    return suffix.size <= text.size &&
           text_equal(jinja_part(text, text.size - suffix.size, text.size), suffix);
}

/* The character at or before the byte `*at`, which moves past it. */
int32_t jinja_next_character(Text text, size_t *at);
int32_t jinja_previous_character(Text text, size_t *at);

void jinja_write_character(Run *run, int32_t code);

bool jinja_is_space(int32_t code);
bool jinja_is_printable(int32_t code);
bool jinja_is_lower(int32_t code);
bool jinja_is_upper(int32_t code);

int64_t jinja_count_characters(Run *run, Text text);

/* The byte at which a character starts, or the size if the text is shorter. */
size_t jinja_character_offset(Run *run, Text text, int64_t index);

/* The byte at which the first or last `part` starts, or NOT_FOUND. */
size_t jinja_find(Run *run, Text text, Text part);
size_t jinja_find_last(Run *run, Text text, Text part);

/* Strips the given characters, or white space if `characters` is NULL. */
Text jinja_strip(Run *run, Text text, const Text *characters, StripSides sides);

/* Moves the first line of `*rest` to `*line`, and returns the break that ended it. */
Text jinja_next_line(Run *run, Text *rest, Text *line);

Text jinja_change_case(Run *run, Text text, LetterCase wanted);

#endif
