#include <ctype.h>

#include "characters.h"
#include "decoder.h"
#include "settings.h"

/* The steps that we follow, in the order that they may come. */
typedef enum { PHASE_START, PHASE_REPLACED, PHASE_BYTES, PHASE_FUSED, PHASE_STRIPPED } Phase;

typedef struct {
    TokenDecoder *decoder;
    Phase phase;
    Text mark, replacement;
    bool drops_opening_marks, byte_level, falls_back, spaces_tokens;
} Recipe;

static bool reach(Recipe *recipe, Phase earliest, Phase latest, Phase next, Error *error) {
    bool fits = recipe->phase >= earliest && recipe->phase <= latest;
    recipe->phase = next;
    return fits || FAIL(error, "this step is not supported at this place in a Sequence");
}

static bool read_replace(Recipe *recipe, const json_t *step, Error *error) {
    recipe->mark = json_text(json_object_get(json_object_get(step, "pattern"), "String"));
    return settings_known(step, "pattern content", error) &&
           setting_text(step, "content", &recipe->replacement, error) &&
           (recipe->mark.size > 0 || FAIL(error, "only a String pattern is supported"));
}

static bool read_strip(TokenDecoder *decoder, const json_t *step, Error *error) {
    Text content;
    if (!settings_known(step, "content start stop", error) ||
        !setting_character(step, "content", &content, error)) {
        return false;
    }
    buffer_append_text(&decoder->stripped, content);
    if (json_number_value(json_object_get(step, "stop")) != 0) {
        return FAIL(error, "the option \"stop\" is not supported");
    }
    return json_whole_number(json_object_get(step, "start"), 0, INT32_MAX, &decoder->strip_count) ||
           FAIL(error, "\"start\" must be a count");
}

static bool read_step(void *target, const json_t *step, Error *error) {
    Recipe *recipe = target;
    if (setting_has_type(step, "Replace")) {
        return reach(recipe, PHASE_START, PHASE_START, PHASE_REPLACED, error) &&
               read_replace(recipe, step, error);
    }
    if (setting_has_type(step, "Metaspace")) {
        PrependRule rule = PREPEND_ALWAYS;
        recipe->replacement = text_of(" ");
        return reach(recipe, PHASE_START, PHASE_START, PHASE_REPLACED, error) &&
               metaspace_read(step, &recipe->mark, &recipe->drops_opening_marks, &rule, error);
    }
    if (setting_has_type(step, "ByteLevel")) {
        recipe->byte_level = true;
        return reach(recipe, PHASE_START, PHASE_START, PHASE_FUSED, error) &&
               settings_known(step, "add_prefix_space trim_offsets use_regex", error);
    }
    if (setting_has_type(step, "ByteFallback")) {
        recipe->falls_back = true;
        return reach(recipe, PHASE_START, PHASE_REPLACED, PHASE_BYTES, error) &&
               settings_known(step, "", error);
    }
    if (setting_has_type(step, "Fuse")) {
        return reach(recipe, PHASE_START, PHASE_FUSED, PHASE_FUSED, error) &&
               settings_known(step, "", error);
    }
    if (setting_has_type(step, "Strip")) {
        return reach(recipe, PHASE_FUSED, PHASE_FUSED, PHASE_STRIPPED, error) &&
               read_strip(recipe->decoder, step, error);
    }
    return FAIL(error, "this step is not supported");
}

static void append_replaced(Buffer *bytes, Text spelling, Text mark, Text replacement) {
    const char *end = spelling.data + spelling.size;
    const char *at = spelling.data;
    while (mark.size > 0) {
        const char *found = memmem(at, (size_t)(end - at), mark.data, mark.size);
        if (!found) {
            break;
        }
        buffer_append(bytes, at, (size_t)(found - at));
        buffer_append_text(bytes, replacement);
        at = found + mark.size;
    }
    buffer_append(bytes, at, (size_t)(end - at));
}

/* A token with a character that spells no byte, as an added one may have, stands for itself. */
static void append_spelled_bytes(Buffer *bytes, Text spelling) {
    size_t start = bytes->size;
    for (size_t at = 0; at < spelling.size;) {
        Character character = character_at(spelling.data + at);
        int byte = character_to_byte(character.code);
        if (byte < 0) {
            buffer_truncate(bytes, start);
            buffer_append_text(bytes, spelling);
            return;
        }
        *buffer_extend(bytes, 1) = (char)byte;
        at += character.size;
    }
}

static bool is_fallback_byte(Text spelling) {
    return spelling.size == 6 && text_starts_with(spelling, text_of("<0x")) &&
           isxdigit((uint8_t)spelling.data[3]) && isxdigit((uint8_t)spelling.data[4]) &&
           spelling.data[5] == '>';
}

static void set_token(const Recipe *recipe, int32_t id, Text spelling, bool special) {
    Buffer *bytes = &recipe->decoder->bytes;
    DecodedToken token = {.start = bytes->size, .exists = true, .special = special};
    buffer_append(bytes, " ", recipe->spaces_tokens ? 1 : 0);
    if (recipe->byte_level) {
        append_spelled_bytes(bytes, spelling);
    } else if (recipe->falls_back && is_fallback_byte(spelling)) {
        token.is_fallback_byte = true;
        *buffer_extend(bytes, 1) = (char)strtol(spelling.data + 3, NULL, 16);
    } else {
        append_replaced(bytes, spelling, recipe->mark, recipe->replacement);
    }
    token.size = (uint32_t)(bytes->size - token.start);
    if (recipe->drops_opening_marks && !token.is_fallback_byte) {
        append_replaced(bytes, spelling, recipe->mark, text_of(""));
        token.has_opening = true;
        token.opening_size = (uint32_t)(bytes->size - token.start - token.size);
    }
    recipe->decoder->tokens[id] = token;
}

bool token_decoder_read(TokenDecoder *decoder, const json_t *settings, const Vocabulary *vocabulary,
                        const AddedTokens *added, Error *error) {
    Recipe recipe = {decoder, .spaces_tokens = !settings};
    if (!settings_read_steps(settings, "decoders", read_step, &recipe, error)) {
        return false;
    }
    if (recipe.spaces_tokens) {
        buffer_append(&decoder->stripped, " ", 1);
        decoder->strip_count = 1;
    }
    for (size_t i = 0; i < vocabulary->entries.count; i++) {
        decoder->size = MAX(decoder->size, vocabulary->entries.items[i].id + 1);
    }
    for (size_t i = 0; i < added->all.count; i++) {
        decoder->size = MAX(decoder->size, added->all.items[i].id + 1);
    }
    decoder->tokens = NEW_ARRAY(DecodedToken, decoder->size);
    for (size_t i = 0; i < vocabulary->entries.count; i++) {
        set_token(&recipe, vocabulary->entries.items[i].id, vocabulary_spelling(vocabulary, i),
                  false);
    }
    for (size_t i = 0; i < added->all.count; i++) {
        const AddedToken *token = &added->all.items[i];
        set_token(&recipe, token->id, buffer_text(&token->spelling), token->special);
    }
    return true;
}
