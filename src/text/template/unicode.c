#include "unicode.h"

#include <utf8proc.h>

enum {
    SHARP_S = 0xdf,
    CAPITAL_I_WITH_DOT = 0x130,
    IOTA_SUBSCRIPT = 0x345,
    CAPITAL_SIGMA = 0x3a3,
    IOTA = 0x3b9,
    FINAL_SIGMA = 0x3c2,
    REPLACEMENT_CHARACTER = 0xfffd,
};

static bool continues_character(char byte) {
    return (byte & 0xc0) == 0x80;
}

int32_t jinja_next_character(Text text, size_t *at) {
    const uint8_t *bytes = (const uint8_t *)text.data + *at;
    int32_t code = bytes[0];
    ptrdiff_t size = code < 0x80 ? 1 : utf8proc_iterate(bytes, (ptrdiff_t)(text.size - *at), &code);
    *at += size < 0 ? 1 : (size_t)size;
    return size < 0 ? REPLACEMENT_CHARACTER : code;
}

int32_t jinja_previous_character(Text text, size_t *at) {
    do {
        --*at;
    } while (*at > 0 && continues_character(text.data[*at]));
    size_t start = *at;
    return jinja_next_character(text, &start);
}

void jinja_write_character(Run *run, int32_t code) {
    uint8_t bytes[4];
    size_t size = (size_t)utf8proc_encode_char(code, bytes);
    jinja_write(run, (Text){(const char *)bytes, size});
}

static bool breaks_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 ||
           code == 0x2028 || code == 0x2029;
}

bool jinja_is_space(int32_t code) {
    return code == ' ' || code == '\t' || code == 0x1f || breaks_line(code) ||
           (code > 0x7f && utf8proc_category(code) == UTF8PROC_CATEGORY_ZS);
}

/* The separators and the control, private and unassigned characters are not. */
bool jinja_is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

bool jinja_is_lower(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LL ||
           (category > UTF8PROC_CATEGORY_LT && category != UTF8PROC_CATEGORY_LO &&
            utf8proc_toupper(code) != code);
}

bool jinja_is_upper(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_LU ||
           (category > UTF8PROC_CATEGORY_LT && utf8proc_tolower(code) != code);
}

int64_t jinja_count_characters(Run *run, Text text) {
    jinja_spend_bytes(run, text.size);
    int64_t count = 0;
    for (size_t at = 0; at < text.size; at++) {
        count += !continues_character(text.data[at]);
    }
    return count;
}

size_t jinja_character_offset(Run *run, Text text, int64_t index) {
    size_t at = 0;
    while (at < text.size && (continues_character(text.data[at]) || index-- > 0)) {
        at++;
    }
    jinja_spend_bytes(run, at);
    return at;
}

size_t jinja_find(Run *run, Text text, Text part) {
    const char *found = memmem(text.data, text.size, part.data, part.size);
    jinja_spend_bytes(run, found ? (size_t)(found - text.data) + part.size : text.size);
    return found ? (size_t)(found - text.data) : NOT_FOUND;
}

size_t jinja_find_last(Run *run, Text text, Text part) {
    for (size_t end = text.size; end >= part.size; end--) {
        bool may_match = part.size == 0 || text.data[end - part.size] == part.data[0];
        jinja_spend_bytes(run, may_match ? part.size : 0);
        if (may_match && text_equal(jinja_part(text, end - part.size, end), part)) {
            return end - part.size;
        }
    }
    return NOT_FOUND;
}

static bool is_stripped(Run *run, int32_t code, Text bytes, const Text *characters) {
    jinja_spend(run, 1);
    return characters ? jinja_find(run, *characters, bytes) != NOT_FOUND : jinja_is_space(code);
}

Text jinja_strip(Run *run, Text text, const Text *characters, StripSides sides) {
    while ((sides & STRIP_LEFT) && text.size > 0) {
        size_t at = 0;
        int32_t code = jinja_next_character(text, &at);
        if (!is_stripped(run, code, jinja_part(text, 0, at), characters)) {
            break;
        }
        text = jinja_part(text, at, text.size);
    }
    while ((sides & STRIP_RIGHT) && text.size > 0) {
        size_t at = text.size;
        int32_t code = jinja_previous_character(text, &at);
        if (!is_stripped(run, code, jinja_part(text, at, text.size), characters)) {
            break;
        }
        text.size = at;
    }
    return text;
}

Text jinja_next_line(Run *run, Text *rest, Text *line) {
    Text text = *rest;
    size_t end = 0;
    size_t at = 0;
    while (at < text.size && !breaks_line(jinja_next_character(text, &at))) {
        end = at;
    }
    if (at > end && at < text.size && text.data[end] == '\r' && text.data[at] == '\n') {
        at++;
    }
    jinja_spend_bytes(run, at);
    *line = jinja_part(text, 0, end);
    *rest = jinja_part(text, at, text.size);
    return jinja_part(text, end, at);
}

static bool has_case(int32_t code) {
    return jinja_is_lower(code) || jinja_is_upper(code) ||
           utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
}

static bool is_transparent_to_case(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == '\'' || code == '.' || code == ':' || code == 0xb7 || code == 0x2018 ||
           code == 0x2019 || category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_ME ||
           category == UTF8PROC_CATEGORY_CF || category == UTF8PROC_CATEGORY_LM ||
           category == UTF8PROC_CATEGORY_SK;
}

static bool letter_adjoins(Text text, size_t at, bool before) {
    while (before ? at > 0 : at < text.size) {
        int32_t code =
            before ? jinja_previous_character(text, &at) : jinja_next_character(text, &at);
        if (!is_transparent_to_case(code)) {
            return has_case(code);
        }
    }
    return false;
}

static void write_lower(Run *run, Text text, ByteRange place, int32_t code) {
    if (code == CAPITAL_I_WITH_DOT) {
        jinja_write_string(run, "i\u0307");
    } else if (code == CAPITAL_SIGMA && letter_adjoins(text, place.start, true) &&
               !letter_adjoins(text, place.end, false)) {
        jinja_write_character(run, FINAL_SIGMA);
    } else {
        jinja_write_character(run, utf8proc_tolower(code));
    }
}

/* The letters that have no single capital, such as ligatures, are those that fold to several. */
static void write_upper(Run *run, int32_t code, bool as_title) {
    int32_t single = as_title ? utf8proc_totitle(code) : utf8proc_toupper(code);
    int32_t folded[4] = {0};
    ptrdiff_t count = 1;
    bool has_title = as_title && utf8proc_category(single) == UTF8PROC_CATEGORY_LT;
    if (code >= SHARP_S && !has_title && !jinja_is_upper(code)) {
        count = utf8proc_decompose_char(code, folded, COUNT_OF(folded), UTF8PROC_CASEFOLD, NULL);
    }
    if (count <= 1) {
        jinja_write_character(run, single);
        return;
    }
    for (ptrdiff_t i = 0; i < count; i++) {
        bool stays_lower = as_title && i > 0 && (i > 1 || has_case(folded[0]));
        int32_t lower = folded[i] == IOTA ? IOTA_SUBSCRIPT : folded[i];
        jinja_write_character(run, stays_lower ? lower : utf8proc_toupper(folded[i]));
    }
}

static bool raises_next(LetterCase wanted, int32_t code) {
    switch (wanted) {
    case CASE_TITLE:
        return !has_case(code);
    case CASE_JINJA_TITLE:
        return jinja_is_space(code) || (code > 0 && code < 0x80 && strchr("-({[<", code));
    default:
        return wanted == CASE_UPPER;
    }
}

Text jinja_change_case(Run *run, Text text, LetterCase wanted) {
    jinja_spend(run, text.size);
    size_t start = run->output->size;
    bool raise = wanted != CASE_LOWER;
    for (size_t at = 0; at < text.size;) {
        size_t before = at;
        int32_t code = jinja_next_character(text, &at);
        if (raise) {
            write_upper(run, code, wanted == CASE_TITLE || wanted == CASE_CAPITALIZED);
        } else {
            write_lower(run, text, (ByteRange){before, at}, code);
        }
        raise = raises_next(wanted, code);
    }
    return jinja_take(run, start);
}
