#include "added_tokens.h"

#include "characters.h"
#include "settings.h"

static bool read_options(AddedToken *token, const json_t *item, Error *error) {
    bool ok = settings_known(item, "id content special normalized single_word lstrip rstrip __type",
                             error) &&
              setting_flag(item, "special", &token->special, error);
    token->normalized = !token->special;
    return ok && setting_flag(item, "normalized", &token->normalized, error) &&
           setting_flag(item, "single_word", &token->single_word, error) &&
           setting_flag(item, "lstrip", &token->strips_left, error) &&
           setting_flag(item, "rstrip", &token->strips_right, error);
}

static bool spell(AddedToken *token, Text content, const TextSteps *steps, Error *error) {
    size_t allowance = text_steps_allowance(content);
    size_t count = token->normalized ? steps->normalizer_count : 0;
    TextStepState state = {0};
    bool ok = true;
    buffer_append_text(&token->spelling, content);
    for (size_t i = 0; ok && i < count && token->spelling.size > 0; i++) {
        TextPiece piece = {.text = buffer_text(&token->spelling)};
        ok = text_step_rewrite(&steps->items[i], &state, &piece, &allowance, error);
        if (ok && piece.within) {
            buffer_truncate(&token->spelling, 0);
            buffer_append_text(&token->spelling, piece.text);
        }
    }
    text_step_state_free(&state);
    return ok && (token->spelling.size > 0 || FAIL(error, "normalising leaves nothing of it"));
}

typedef struct {
    const Vocabulary *vocabulary;
    const TextSteps *steps;
    Vocabulary places; /* in the list of all, by content */
    int32_t next_id;
} Reader;

static bool read_token(AddedTokens *added, Reader *reader, const json_t *item, Error *error) {
    Text content;
    if (!setting_text(item, "content", &content, error)) {
        return false;
    }
    if (content.size == 0) {
        return true;
    }
    int32_t place = vocabulary_find(&reader->places, content);
    if (place == NO_TOKEN) {
        int32_t id = vocabulary_find(reader->vocabulary, content);
        if (id == NO_TOKEN) {
            id = reader->next_id++;
            vocabulary_add(&added->beyond_model, content, id);
        }
        place = (int32_t)added->all.count;
        vocabulary_add(&reader->places, content, place);
        ARRAY_PUSH(&added->all, (AddedToken){.id = id});
    }
    AddedToken *token = &added->all.items[place];
    bool was_special = token->special;
    buffer_free(&token->spelling);
    *token = (AddedToken){.id = token->id};
    bool ok = read_options(token, item, error) && spell(token, content, reader->steps, error);
    token->special |= was_special;
    return ok || FAIL_WITHIN(error, "\"%s\"", content.data);
}

static int compare_spellings(const void *a, const void *b) {
    const Buffer *left = &(*(const AddedToken *const *)a)->spelling;
    const Buffer *right = &(*(const AddedToken *const *)b)->spelling;
    int order = memcmp(left->data, right->data, MIN(left->size, right->size));
    return order ? order : (left->size > right->size) - (left->size < right->size);
}

static void build_index(AddedTokenIndex *index, const AddedTokens *added, bool normalized) {
    for (size_t i = 0; i < added->all.count; i++) {
        const AddedToken *token = &added->all.items[i];
        if (token->normalized == normalized) {
            ARRAY_PUSH(&index->sorted, token);
            index->first_bytes[(uint8_t)token->spelling.data[0]] = true;
        }
    }
    if (index->sorted.count > 1) {
        qsort(index->sorted.items, index->sorted.count, sizeof(AddedToken *), compare_spellings);
    }
}

bool added_tokens_read(AddedTokens *added, const json_t *list, const Vocabulary *vocabulary,
                       const TextSteps *steps, Error *error) {
    Reader reader = {vocabulary, steps, .next_id = (int32_t)vocabulary->entries.count};
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        ok = read_token(added, &reader, json_array_get(list, i), error);
    }
    vocabulary_free(&reader.places);
    if (ok) {
        build_index(&added->raw, added, false);
        build_index(&added->normalized, added, true);
    }
    return ok;
}

void added_tokens_free(AddedTokens *added) {
    for (size_t i = 0; i < added->all.count; i++) {
        buffer_free(&added->all.items[i].spelling);
    }
    free(added->all.items);
    vocabulary_free(&added->beyond_model);
    free(added->raw.sorted.items);
    free(added->normalized.sorted.items);
}

/* Among tokens [low, high), which agree before `depth`: the first with `byte` or more there. */
static size_t first_from(const AddedTokenIndex *index, size_t low, size_t high, size_t depth,
                         int byte) {
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        const Buffer *spelling = &index->sorted.items[middle]->spelling;
        if (depth < spelling->size && (uint8_t)spelling->data[depth] >= byte) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

static const AddedToken *longest_at(const AddedTokenIndex *index, Text text, size_t at) {
    const AddedToken *longest = NULL;
    size_t low = 0;
    size_t high = index->sorted.count;
    for (size_t depth = 0; low < high && at + depth < text.size; depth++) {
        int byte = (uint8_t)text.data[at + depth];
        low = first_from(index, low, high, depth, byte);
        high = first_from(index, low, high, depth, byte + 1);
        if (low < high && index->sorted.items[low]->spelling.size == depth + 1) {
            longest = index->sorted.items[low];
        }
    }
    return longest;
}

static bool touches_word(Text text, ByteRange range) {
    return (range.start > 0 &&
            character_is_of_word(character_before(text.data + range.start).code)) ||
           (range.end < text.size &&
            character_is_of_word(character_at(text.data + range.end).code));
}

static size_t strip_left(const AddedTokenSearch *search, size_t start) {
    while (start > search->taken) {
        Character character = character_before(search->text.data + start);
        if (!character_is_space(character.code)) {
            return start;
        }
        start -= character.size;
    }
    return search->taken;
}

static size_t strip_right(AddedTokenSearch *search, size_t end) {
    end = MAX(end, search->spaces_end); /* a token within that run strips to the same place */
    while (end < search->text.size) {
        Character character = character_at(search->text.data + end);
        if (!character_is_space(character.code)) {
            break;
        }
        end += character.size;
    }
    search->spaces_end = end;
    return end;
}

const AddedToken *added_tokens_next(AddedTokenSearch *search, ByteRange *range) {
    const AddedTokenIndex *index = search->index;
    Text text = search->text;
    for (size_t at = search->next; index->sorted.count > 0 && at < text.size;) {
        const AddedToken *token =
            index->first_bytes[(uint8_t)text.data[at]] ? longest_at(index, text, at) : NULL;
        if (!token) {
            at++;
            continue;
        }
        *range = (ByteRange){at, at + token->spelling.size};
        at = search->next = range->end;
        if ((token->special && index->skips_special) ||
            (token->single_word && touches_word(text, *range))) {
            continue;
        }
        range->start = token->strips_left ? strip_left(search, range->start) : range->start;
        range->end = token->strips_right ? strip_right(search, range->end) : range->end;
        if (range->start < range->end) {
            search->taken = range->end;
            return token;
        }
    }
    return NULL;
}
