#include "bpe.h"
#include "characters.h"
#include "json_cursor.h"
#include "settings.h"

typedef ARRAY(bool) TakenIds;

/* False if the id was taken before. */
static bool take_id(TakenIds *taken, int32_t id) {
    ARRAY_RESERVE(taken, (size_t)id + 1);
    while (taken->count <= (size_t)id) {
        taken->items[taken->count++] = false;
    }
    bool was_free = !taken->items[id];
    taken->items[id] = true;
    return was_free;
}

static bool read_vocabulary(Vocabulary *vocabulary, Text json, Error *error) {
    TakenIds taken = {0};
    JsonCursor cursor = {.rest = json};
    Buffer spelling = {0};
    bool ok = json_cursor_take(&cursor, '{') || FAIL(error, "\"vocab\" must be an object");
    for (bool more = ok; more; more = ok && json_cursor_take(&cursor, ',')) {
        int32_t id = 0;
        if (!json_cursor_string(&cursor, &spelling) || !json_cursor_take(&cursor, ':')) {
            ok = FAIL(error, "\"vocab\" has no token at place %zu", vocabulary->entries.count + 1);
        } else if (!json_cursor_count(&cursor, TOKEN_ID_LIMIT, &id) || !take_id(&taken, id) ||
                   vocabulary_find(vocabulary, buffer_text(&spelling)) != NO_TOKEN) {
            ok = FAIL(error, "the token \"%s\" must come once, with an id of its own below %d",
                      buffer_text(&spelling).data, TOKEN_ID_LIMIT);
        } else {
            vocabulary_add(vocabulary, buffer_text(&spelling), id);
        }
    }
    ok = ok && (json_cursor_take(&cursor, '}') ||
                FAIL(error, "\"vocab\" is not valid after \"%s\"", buffer_text(&spelling).data));
    buffer_free(&spelling);
    free(taken.items);
    return ok;
}

/* A merge is ["a", "b"] or, in older files, "a b". */
static bool read_pair(JsonCursor *cursor, Buffer *left, Buffer *right) {
    if (json_cursor_take(cursor, '[')) {
        return json_cursor_string(cursor, left) && json_cursor_take(cursor, ',') &&
               json_cursor_string(cursor, right) && json_cursor_take(cursor, ']');
    }
    const char *space =
        json_cursor_string(cursor, left) ? memchr(buffer_text(left).data, ' ', left->size) : NULL;
    if (!space) {
        return false;
    }
    size_t left_size = (size_t)(space - left->data);
    buffer_truncate(right, 0);
    buffer_append(right, space + 1, left->size - left_size - 1);
    buffer_truncate(left, left_size);
    return !memchr(right->data, ' ', right->size);
}

typedef ARRAY(BpeMerge) MergeList;

static bool find_merge(const Vocabulary *vocabulary, Buffer *left, Text right, BpeMerge *merge) {
    merge->left = vocabulary_find(vocabulary, buffer_text(left));
    merge->right = vocabulary_find(vocabulary, right);
    size_t left_size = left->size;
    buffer_append_text(left, right);
    merge->result = vocabulary_find(vocabulary, buffer_text(left));
    buffer_truncate(left, left_size);
    return merge->left != NO_TOKEN && merge->right != NO_TOKEN && merge->result != NO_TOKEN;
}

static void note_joined_words(BpeModel *model, Text left, Text right) {
    if (text_starts_with(right, text_of(SPACE_MARK))) {
        model->ends_word[(uint8_t)left.data[left.size - 1]] = false;
        if (memmem(left.data, left.size, "<0x", 3)) { /* it may stand for any byte */
            memset(model->ends_word, false, sizeof model->ends_word);
        }
    }
}

/* Of a pair that is listed twice, the later counts. */
static void build_merge_table(BpeModel *model, const MergeList *merges) {
    size_t slots = 2;
    while (slots < 2 * merges->count) {
        slots *= 2;
    }
    model->merges = NEW_ARRAY(BpeMerge, slots);
    model->merge_mask = slots - 1;
    for (size_t i = 0; i < merges->count; i++) {
        *bpe_merge_slot(model, merges->items[i].left, merges->items[i].right) = merges->items[i];
    }
}

static bool read_merges(BpeModel *model, Text json, Error *error) {
    JsonCursor cursor = {.rest = json};
    MergeList merges = {0};
    Buffer left = {0};
    Buffer right = {0};
    bool ok = json_cursor_take(&cursor, '[') || FAIL(error, "\"merges\" must be a list");
    while (ok && !json_cursor_take(&cursor, ']')) {
        BpeMerge merge = {.rank = (uint32_t)merges.count + 1};
        if ((merges.count > 0 && !json_cursor_take(&cursor, ',')) ||
            !read_pair(&cursor, &left, &right) || left.size == 0 || right.size == 0) {
            ok = FAIL(error, "merge %u is not a pair of tokens", merge.rank);
        } else if (!find_merge(&model->vocabulary, &left, buffer_text(&right), &merge)) {
            ok = FAIL(error, "merge %u, of \"%s\" and \"%s\", needs a token that \"vocab\" lacks",
                      merge.rank, left.data, right.data);
        } else {
            ARRAY_PUSH(&merges, merge);
            note_joined_words(model, buffer_text(&left), buffer_text(&right));
        }
    }
    build_merge_table(model, &merges);
    free(merges.items);
    buffer_free(&left);
    buffer_free(&right);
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

bool bpe_read(BpeModel *model, const TokenizerFile *file, bool byte_level, Error *error) {
    const json_t *settings = json_member(file->root, "model");
    bool falls_back = false;
    model->byte_level = byte_level;
    if (!check_options(settings, error) ||
        !setting_flag(settings, "byte_fallback", &falls_back, error) ||
        !setting_flag(settings, "fuse_unk", &model->fuse_unknown, error) ||
        !setting_flag(settings, "ignore_merges", &model->ignore_merges, error) ||
        !read_vocabulary(&model->vocabulary, file->vocabulary, error)) {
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
    return read_merges(model, file->merges, error);
}

void bpe_free(BpeModel *model) {
    vocabulary_free(&model->vocabulary);
    free(model->merges);
}
