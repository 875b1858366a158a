#include "decoder.h"

#include "characters.h"

#define REPLACEMENT_CHARACTER "\xef\xbf\xbd"

const DecodedToken *token_decoder_find(const TokenDecoder *decoder, int32_t id) {
    return id >= 0 && id < decoder->size && decoder->tokens[id].exists ? &decoder->tokens[id]
                                                                       : NULL;
}

/* The bytes at a fault that one U+FFFD replaces: as many as could have begun a character. */
static size_t broken_size(Text bytes) {
    for (size_t size = MIN(bytes.size, 3); size > 1; size--) {
        char completed[] = "\x80\x80\x80\x80";
        memcpy(completed, bytes.data, size);
        if (characters_valid_size((Text){completed, 4}) > size) {
            return size;
        }
    }
    return 1;
}

static void append_mended(Buffer *text, Text bytes) {
    while (bytes.size > 0) {
        size_t size = characters_valid_size(bytes);
        if (size > 0) {
            buffer_append(text, bytes.data, size);
        } else {
            buffer_append_text(text, text_of(REPLACEMENT_CHARACTER));
            size = broken_size(bytes);
        }
        bytes = (Text){bytes.data + size, bytes.size - size};
    }
}

/* A run of fallback bytes is text as a whole, or else each of them is broken. */
static void end_fallback_run(Buffer *bytes, size_t size) {
    Text run = {buffer_text(bytes).data + bytes->size - size, size};
    if (characters_valid_size(run) < size) {
        buffer_truncate(bytes, bytes->size - size);
        for (size_t i = 0; i < size; i++) {
            buffer_append_text(bytes, text_of(REPLACEMENT_CHARACTER));
        }
    }
}

static Text strip_start(const TokenDecoder *decoder, Text bytes) {
    Text stripped = buffer_text(&decoder->stripped);
    for (int64_t i = 0; i < decoder->strip_count && text_starts_with(bytes, stripped); i++) {
        bytes = (Text){bytes.data + stripped.size, bytes.size - stripped.size};
    }
    return bytes;
}

void token_decoder_run(const TokenDecoder *decoder, const int32_t *ids, size_t count,
                       unsigned flags, Buffer *text) {
    Buffer bytes = {0};
    size_t fallback_run = 0;
    bool opens = !(flags & DECODE_CONTINUATION);
    for (size_t i = 0; i < count; i++) {
        const DecodedToken *token = token_decoder_find(decoder, ids[i]);
        if (!token || (token->special && (flags & DECODE_SKIP_SPECIAL))) {
            continue;
        }
        if (!token->is_fallback_byte) {
            end_fallback_run(&bytes, fallback_run);
        }
        fallback_run = token->is_fallback_byte ? fallback_run + 1 : 0;
        const char *start = decoder->bytes.data + token->start;
        if (opens && token->has_opening) {
            buffer_append(&bytes, start + token->size, token->opening_size);
        } else {
            buffer_append(&bytes, start, token->size);
        }
        opens = false;
    }
    end_fallback_run(&bytes, fallback_run);
    Text whole = buffer_text(&bytes);
    append_mended(text, flags & DECODE_CONTINUATION ? whole : strip_start(decoder, whole));
    buffer_free(&bytes);
}

void token_decoder_free(TokenDecoder *decoder) {
    free(decoder->tokens);
    buffer_free(&decoder->bytes);
    buffer_free(&decoder->stripped);
}
