#include "bpe.h"
#include "characters.h"
#include "settings.h"

static bool read_vocabulary(Vocabulary *vocabulary, json_t *tokens, Error *error) {
    if (json_object_size(tokens) == 0) {
        return FAIL(error, "\"vocab\" must be an object of tokens and their ids");
    }
    bool *taken = NEW_ARRAY(bool, TOKEN_ID_LIMIT);
    bool ok = true;
    const char *spelling = NULL;
    json_t *value = NULL;
    json_object_foreach (tokens, spelling, value) {
        int64_t id = 0;
        if (!json_whole_number(value, 0, TOKEN_ID_LIMIT - 1, &id) || taken[id]) {
            ok = FAIL(error, "the token \"%s\" needs an id of its own below %d", spelling,
                      TOKEN_ID_LIMIT);
            break;
        }
        taken[id] = true;
        vocabulary_add(vocabulary, text_of(spelling), (int32_t)id);
    }
    free(taken);
    return ok;
}

/* A merge is ["a", "b"] or, in older files, "a b". */
static bool read_pair(const json_t *merge, Text *left, Text *right) {
    if (json_is_array(merge)) {
        *left = json_text(json_array_get(merge, 0));
        *right = json_text(json_array_get(merge, 1));
        return json_array_size(merge) == 2 && left->size > 0 && right->size > 0;
    }
    Text both = json_text(merge);
    const char *space = memchr(both.data, ' ', both.size);
    if (!space) {
        return false;
    }
    *left = (Text){both.data, (size_t)(space - both.data)};
    *right = (Text){space + 1, both.size - left->size - 1};
    return left->size > 0 && right->size > 0 && !memchr(right->data, ' ', right->size);
}

static bool add_merge(BpeModel *model, Text left, Text right, uint32_t rank, Buffer *joined) {
    buffer_truncate(joined, 0);
    buffer_append_text(joined, left);
    buffer_append_text(joined, right);
    const Vocabulary *vocabulary = &model->vocabulary;
    BpeMerge merge = {vocabulary_find(vocabulary, left), vocabulary_find(vocabulary, right),
                      vocabulary_find(vocabulary, buffer_text(joined)), rank};
    if (merge.left == NO_TOKEN || merge.right == NO_TOKEN || merge.result == NO_TOKEN) {
        return false;
    }
    *bpe_merge_slot(model, merge.left, merge.right) = merge;
    if (text_starts_with(right, text_of(SPACE_MARK))) {
        model->ends_word[(uint8_t)left.data[left.size - 1]] = false;
        if (memmem(left.data, left.size, "<0x", 3)) { /* it may stand for any byte */
            memset(model->ends_word, false, sizeof model->ends_word);
        }
    }
    return true;
}

static bool read_merges(BpeModel *model, const json_t *merges, Error *error) {
    size_t slots = 2;
    while (slots < 2 * json_array_size(merges)) {
        slots *= 2;
    }
    model->merges = NEW_ARRAY(BpeMerge, slots);
    model->merge_mask = slots - 1;
    Buffer joined = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(merges); i++) {
        Text left;
        Text right;
        if (!read_pair(json_array_get(merges, i), &left, &right)) {
            ok = FAIL(error, "merge %zu is not a pair of tokens", i + 1);
        } else if (!add_merge(model, left, right, (uint32_t)i + 1, &joined)) {
            ok = FAIL(error, "merge %zu, for \"%s\", needs a token that \"vocab\" lacks", i + 1,
                      joined.data);
        }
    }
    buffer_free(&joined);
    return ok;
}

/* Returns whether the model can spell every text. */
static bool find_byte_tokens(BpeModel *model, bool falls_back) {
    Buffer spelling = {0};
    bool spells_all = true;
    for (int byte = 0; byte < 256; byte++) {
        buffer_truncate(&spelling, 0);
        character_append(&spelling, model->byte_level ? character_for_byte((uint8_t)byte) : byte);
        model->byte_ids[byte] = vocabulary_find(&model->vocabulary, buffer_text(&spelling));
        buffer_truncate(&spelling, 0);
        buffer_printf(&spelling, "<0x%02X>", (unsigned)byte);
        model->fallback_ids[byte] =
            falls_back ? vocabulary_find(&model->vocabulary, buffer_text(&spelling)) : NO_TOKEN;
        spells_all &= model->fallback_ids[byte] != NO_TOKEN ||
                      ((byte < 0x80 || model->byte_level) && model->byte_ids[byte] != NO_TOKEN);
    }
    buffer_free(&spelling);
    /* A dropped or unknown character would bring others next to a space mark. */
    bool has_words = spells_all && !model->ignore_merges &&
                     vocabulary_find(&model->vocabulary, text_of(SPACE_MARK)) != NO_TOKEN;
    memset(model->ends_word, has_words, sizeof model->ends_word);
    return spells_all;
}

static bool check_options(const json_t *settings, Error *error) {
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    bool is_bpe = json_member(settings, "type") ? setting_has_type(settings, "BPE")
                                                : json_member(settings, "merges") != NULL;
    if (!is_bpe) {
        return FAIL(error, "the type \"%s\" is not supported, only BPE",
                    setting_name(settings, "type"));
    }
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (*setting_name(settings, affixes[i])) {
            return FAIL(error, "the option \"%s\" is not supported", affixes[i]);
        }
    }
    if (json_number_value(json_object_get(settings, "dropout")) != 0) {
        return FAIL(error, "the option \"dropout\" is not supported");
    }
    return settings_known(settings,
                          "vocab merges unk_token fuse_unk byte_fallback ignore_merges dropout "
                          "continuing_subword_prefix end_of_word_suffix",
                          error);
}

bool bpe_read(BpeModel *model, const json_t *settings, bool byte_level, Error *error) {
    bool falls_back = false;
    const json_t *merges = NULL;
    model->byte_level = byte_level;
    if (!check_options(settings, error) ||
        !setting_flag(settings, "byte_fallback", &falls_back, error) ||
        !setting_flag(settings, "fuse_unk", &model->fuse_unknown, error) ||
        !setting_flag(settings, "ignore_merges", &model->ignore_merges, error) ||
        !setting_list(settings, "merges", &merges, error) ||
        !read_vocabulary(&model->vocabulary, json_object_get(settings, "vocab"), error)) {
        return false;
    }
    const json_t *unknown = json_member(settings, "unk_token");
    model->unknown = unknown ? vocabulary_find(&model->vocabulary, json_text(unknown)) : NO_TOKEN;
    bool spells_all = find_byte_tokens(model, falls_back && !byte_level);
    if (!spells_all && unknown && model->unknown == NO_TOKEN) {
        return FAIL(error, "the unk_token \"%s\" is not in \"vocab\"", json_text(unknown).data);
    }
    if (!spells_all && falls_back && byte_level) {
        return FAIL(error, "the option \"byte_fallback\" is not supported after ByteLevel");
    }
    return read_merges(model, merges, error);
}

void bpe_free(BpeModel *model) {
    vocabulary_free(&model->vocabulary);
    free(model->merges);
}
