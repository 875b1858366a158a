#include "bpe.h"

#include <xxhash.h>

#include "characters.h"

enum {
    MOST_CACHE_ENTRIES = 1 << 16,
    CACHED_BYTES = 26,
    CACHED_TOKENS = 9,
    CACHED_SIZE_BITS = 8,
};

/* 64 bytes. A word replaces the one that has its place. */
struct BpeCacheEntry {
    uint8_t size, count;
    char word[CACHED_BYTES];
    uint32_t tokens[CACHED_TOKENS]; /* the id, above the size */
};

/* ---- The symbols that a word starts as ---- */

static void add_symbol(BpeState *state, BpeToken token) {
    int32_t index = (int32_t)state->symbols.count;
    ARRAY_PUSH(&state->symbols, (BpeSymbol){token, .previous = index - 1, .next = index + 1});
}

static bool add_fallback(const BpeModel *model, BpeState *state, Text character) {
    for (size_t i = 0; i < character.size; i++) {
        if (model->fallback_ids[(uint8_t)character.data[i]] == NO_TOKEN) {
            return false;
        }
    }
    for (size_t i = 0; i < character.size; i++) {
        add_symbol(state, (BpeToken){model->fallback_ids[(uint8_t)character.data[i]], 1});
    }
    return true;
}

/* Ends a run of bytes that the model cannot spell. Returns those of them that have no token. */
static uint32_t add_unknown(const BpeModel *model, BpeState *state, uint32_t size) {
    if (size == 0 || model->unknown == NO_TOKEN) {
        return size;
    }
    add_symbol(state, (BpeToken){model->unknown, size});
    return 0;
}

static void start_symbols(const BpeModel *model, BpeState *state, Text word) {
    state->symbols.count = 0;
    uint32_t unknown = 0;
    for (size_t at = 0; at < word.size;) {
        uint32_t size = model->byte_level ? 1 : character_at(word.data + at).size;
        Text unit = {word.data + at, size};
        int32_t id = size == 1 ? model->byte_ids[(uint8_t)unit.data[0]]
                               : vocabulary_find(&model->vocabulary, unit);
        if (id != NO_TOKEN) {
            uint32_t dropped = add_unknown(model, state, unknown);
            add_symbol(state, (BpeToken){id, dropped + size});
            unknown = 0;
        } else if (!add_fallback(model, state, unit)) {
            unknown = size + (model->fuse_unknown ? unknown : add_unknown(model, state, unknown));
        }
        at += size;
    }
    uint32_t dropped = add_unknown(model, state, unknown);
    if (state->symbols.count > 0) {
        BpeSymbol *last = &state->symbols.items[state->symbols.count - 1];
        last->token.size += dropped;
        last->next = -1;
    }
}

/* ---- Merging: the lowest rank first and, among equals, the leftmost ---- */

static void heap_push(BpeState *state, uint64_t key) {
    ARRAY_PUSH(&state->heap, key);
    uint64_t *heap = state->heap.items;
    size_t at = state->heap.count - 1;
    for (; at > 0 && heap[(at - 1) / 2] > key; at = (at - 1) / 2) {
        heap[at] = heap[(at - 1) / 2];
    }
    heap[at] = key;
}

static uint64_t heap_pop(BpeState *state) {
    uint64_t *heap = state->heap.items;
    uint64_t least = heap[0];
    size_t count = --state->heap.count;
    uint64_t key = heap[count];
    size_t at = 0;
    for (size_t child = 1; child < count; child = 2 * at + 1) {
        child += heap[child + 1] < heap[child]; /* heap[count] is `key`, which ends the loop */
        if (heap[child] >= key) {
            break;
        }
        heap[at] = heap[child];
        at = child;
    }
    heap[at] = key;
    return least;
}

/* Queues the merge of a symbol with the next, if there is one. */
static void propose(const BpeModel *model, BpeState *state, int32_t index) {
    BpeSymbol *symbol = &state->symbols.items[index];
    symbol->rank = 0;
    if (symbol->next >= 0) {
        int32_t right = state->symbols.items[symbol->next].token.id;
        const BpeMerge *merge = bpe_merge_slot(model, symbol->token.id, right);
        symbol->rank = merge->rank;
        symbol->result = merge->result;
    }
    if (symbol->rank) {
        heap_push(state, (uint64_t)symbol->rank << 32 | (uint64_t)index);
    }
}

static void merge_symbols(const BpeModel *model, BpeState *state) {
    BpeSymbol *symbols = state->symbols.items;
    for (size_t i = 0; i < state->symbols.count; i++) {
        propose(model, state, (int32_t)i);
    }
    while (state->heap.count > 0) {
        uint64_t key = heap_pop(state);
        int32_t index = (int32_t)(key & UINT32_MAX);
        BpeSymbol *left = &symbols[index];
        if (left->rank != key >> 32) {
            continue; /* an earlier merge took one of the two */
        }
        BpeSymbol *right = &symbols[left->next];
        left->token = (BpeToken){left->result, left->token.size + right->token.size};
        left->next = right->next;
        right->rank = 0;
        if (left->next >= 0) {
            symbols[left->next].previous = index;
        }
        if (left->previous >= 0) {
            propose(model, state, left->previous);
        }
        propose(model, state, index);
    }
}

/* ---- Words ---- */

static int32_t find_whole(const BpeModel *model, BpeState *state, Text word) {
    if (model->byte_level) {
        buffer_truncate(&state->spelling, 0);
        for (size_t i = 0; i < word.size; i++) {
            character_append(&state->spelling, character_for_byte((uint8_t)word.data[i]));
        }
        word = buffer_text(&state->spelling);
    }
    return vocabulary_find(&model->vocabulary, word);
}

static void encode_afresh(const BpeModel *model, BpeState *state, Text word) {
    state->tokens.count = 0;
    int32_t whole = model->ignore_merges ? find_whole(model, state, word) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        ARRAY_PUSH(&state->tokens, (BpeToken){whole, (uint32_t)word.size});
        return;
    }
    start_symbols(model, state, word);
    merge_symbols(model, state);
    const BpeSymbol *symbols = state->symbols.items;
    for (int32_t at = state->symbols.count > 0 ? 0 : -1; at >= 0; at = symbols[at].next) {
        ARRAY_PUSH(&state->tokens, symbols[at].token);
    }
}

static void recall(const BpeCacheEntry *entry, BpeState *state) {
    ARRAY_RESERVE(&state->tokens, CACHED_TOKENS);
    state->tokens.count = entry->count;
    for (size_t i = 0; i < entry->count; i++) {
        state->tokens.items[i] =
            (BpeToken){(int32_t)(entry->tokens[i] >> CACHED_SIZE_BITS), (uint8_t)entry->tokens[i]};
    }
}

static void remember(BpeCacheEntry *entry, const BpeState *state, Text word) {
    entry->size = (uint8_t)word.size;
    entry->count = (uint8_t)state->tokens.count;
    memcpy(entry->word, word.data, word.size);
    for (size_t i = 0; i < entry->count; i++) {
        BpeToken token = state->tokens.items[i];
        entry->tokens[i] = (uint32_t)token.id << CACHED_SIZE_BITS | token.size;
    }
}

void bpe_encode(const BpeModel *model, BpeState *state, Text word) {
    if (word.size > CACHED_BYTES) {
        encode_afresh(model, state, word);
        return;
    }
    size_t mask = model->merge_mask & (MOST_CACHE_ENTRIES - 1); /* a small model, a small cache */
    if (!state->cache) {
        state->cache = NEW_ARRAY(BpeCacheEntry, mask + 1);
    }
    BpeCacheEntry *entry = &state->cache[XXH3_64bits(word.data, word.size) & mask];
    if (text_equal((Text){entry->word, entry->size}, word)) {
        recall(entry, state);
        return;
    }
    encode_afresh(model, state, word);
    if (state->tokens.count <= CACHED_TOKENS) {
        remember(entry, state, word);
    }
}

size_t bpe_first_word(const BpeModel *model, Text text) {
    const size_t mark_size = sizeof SPACE_MARK - 1;
    for (size_t at = 1; !model->byte_level && at + mark_size <= text.size; at++) {
        if (memcmp(text.data + at, SPACE_MARK, mark_size) == 0 &&
            model->ends_word[(uint8_t)text.data[at - 1]]) {
            return at;
        }
    }
    return text.size;
}

void bpe_state_free(BpeState *state) {
    free(state->tokens.items);
    free(state->symbols.items);
    free(state->heap.items);
    buffer_free(&state->spelling);
    free(state->cache);
}
