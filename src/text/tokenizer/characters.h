/* Characters as the tokenizers library sees them, whatever Unicode version our libraries have.
 * Its patterns know Unicode 16, its test for digits Unicode 17 and its normal forms Unicode 9. */
#ifndef LLMBATCH_TOKENIZER_CHARACTERS_H
#define LLMBATCH_TOKENIZER_CHARACTERS_H

#include <utf8proc.h>

#include "llmbatch/base/buffer.h"

/* U+2581, which SentencePiece writes for a space. */
#define SPACE_MARK "\xe2\x96\x81"

typedef struct {
    int32_t code;
    uint32_t size; /* in bytes */
} Character;

static inline bool byte_continues_character(char byte) {
    return ((uint8_t)byte & 0xc0) == 0x80;
}

/* `bytes` is at the start of a character in valid UTF-8. */
static inline Character character_at(const char *bytes) {
    uint8_t lead = (uint8_t)bytes[0];
    if (lead < 0x80) {
        return (Character){lead, 1};
    }
    uint32_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
    int32_t code = lead & (0x7f >> size);
    for (uint32_t i = 1; i < size; i++) {
        code = code << 6 | (bytes[i] & 0x3f);
    }
    return (Character){code, size};
}

/* `end` is at the end of one. */
static inline Character character_before(const char *end) {
    do {
        end--;
    } while (byte_continues_character(*end));
    return character_at(end);
}

void character_append(Buffer *text, int32_t code);

/* The size of the longest start of `bytes` that is valid UTF-8. */
size_t characters_valid_size(Text bytes);

/* For a character newer than Unicode 14, an old one of the same size and category; else `code`. */
int32_t character_stand_in(int32_t code);

utf8proc_category_t character_category(int32_t code);
bool character_is_space(int32_t code);
bool character_is_digit(int32_t code);
bool character_is_of_word(int32_t code);

/* Whether normal forms leave the character alone, and let nothing move or combine across it. */
bool character_is_inert(int32_t code);

/* Byte-level vocabularies spell each byte as one printable character. */
int32_t character_for_byte(uint8_t byte);
int character_to_byte(int32_t code); /* -1 if it spells none */

#endif
