#include "characters.h"

#include <stdlib.h>

typedef struct {
    int32_t first, last;
} CodeRange;

typedef struct {
    CodeRange range;
    int32_t stand_in;
} NewCharacters;

#include "character_tables.h"

void character_append(Buffer *text, int32_t code) {
    uint8_t bytes[4];
    buffer_append(text, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

size_t characters_valid_size(Text bytes) {
    const uint8_t *data = (const uint8_t *)bytes.data;
    size_t at = 0;
    while (at < bytes.size) {
        int32_t code = 0;
        ptrdiff_t size =
            data[at] < 0x80 ? 1 : utf8proc_iterate(data + at, (ptrdiff_t)(bytes.size - at), &code);
        if (size < 0) {
            break;
        }
        at += (size_t)size;
    }
    return at;
}

static int compare_to_range(const void *key, const void *item) {
    int32_t code = *(const int32_t *)key;
    const CodeRange *range = item;
    return code < range->first ? -1 : code > range->last;
}

static const NewCharacters *find_new(int32_t code) {
    if (code < new_characters[0].range.first) {
        return NULL;
    }
    return bsearch(&code, new_characters, COUNT_OF(new_characters), sizeof new_characters[0],
                   compare_to_range);
}

int32_t character_stand_in(int32_t code) {
    const NewCharacters *found = find_new(code);
    return found ? found->stand_in : code;
}

utf8proc_category_t character_category(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category == UTF8PROC_CATEGORY_CN ? utf8proc_category(character_stand_in(code))
                                            : category;
}

bool character_is_space(int32_t code) {
    if (code <= 0x85) {
        return code == ' ' || (code >= '\t' && code <= '\r') || code == 0x85;
    }
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

static bool is_among(int32_t code, const CodeRange *ranges, size_t count) {
    return code >= ranges[0].first &&
           bsearch(&code, ranges, count, sizeof ranges[0], compare_to_range);
}

bool character_is_digit(int32_t code) {
    if (code < 0x80) {
        return code >= '0' && code <= '9';
    }
    utf8proc_category_t category = character_category(code);
    return (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO) ||
           is_among(code, further_digits, COUNT_OF(further_digits));
}

bool character_is_of_word(int32_t code) {
    utf8proc_category_t category = character_category(code);
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC ||
           is_among(code, further_word_characters, COUNT_OF(further_word_characters));
}

bool character_is_inert(int32_t code) {
    /* utf8proc before 2.10 swallows U+11A7 after a Hangul syllable. */
    return code == 0x11a7 || find_new(code) ||
           is_among(code, inert_characters, COUNT_OF(inert_characters));
}

/* The bytes 0 to 0x20, 0x7f to 0xa0 and 0xad become U+0100 onward; the others spell themselves. */
int32_t character_for_byte(uint8_t byte) {
    if (byte <= 0x20) {
        return 0x100 + byte;
    }
    if (byte >= 0x7f && byte <= 0xa0) {
        return 0x121 + byte - 0x7f;
    }
    return byte == 0xad ? 0x143 : byte;
}

int character_to_byte(int32_t code) {
    int byte = code < 0x100   ? code
               : code < 0x121 ? code - 0x100
               : code < 0x143 ? code - 0x121 + 0x7f
                              : 0xad;
    return character_for_byte((uint8_t)byte) == code ? byte : -1;
}
