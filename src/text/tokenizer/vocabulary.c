#include "vocabulary.h"

#include <xxhash.h>

static uint32_t hash_of(Text spelling) {
    return (uint32_t)XXH3_64bits(spelling.data, spelling.size);
}

static void place(Vocabulary *vocabulary, VocabularySlot slot) {
    size_t mask = vocabulary->slot_count - 1;
    size_t at = slot.hash & mask;
    while (vocabulary->slots[at].entry) {
        at = (at + 1) & mask;
    }
    vocabulary->slots[at] = slot;
}

static void grow(Vocabulary *vocabulary) {
    VocabularySlot *old = vocabulary->slots;
    size_t old_count = vocabulary->slot_count;
    vocabulary->slot_count = MAX(old_count * 2, 64);
    vocabulary->slots = NEW_ARRAY(VocabularySlot, vocabulary->slot_count);
    for (size_t i = 0; i < old_count; i++) {
        if (old[i].entry) {
            place(vocabulary, old[i]);
        }
    }
    free(old);
}

void vocabulary_add(Vocabulary *vocabulary, Text spelling, int32_t id) {
    if (vocabulary->entries.count * 2 >= vocabulary->slot_count) {
        grow(vocabulary);
    }
    VocabularyEntry entry = {vocabulary->spellings.size, (uint32_t)spelling.size, id};
    ARRAY_PUSH(&vocabulary->entries, entry);
    buffer_append_text(&vocabulary->spellings, spelling);
    place(vocabulary, (VocabularySlot){hash_of(spelling), (uint32_t)vocabulary->entries.count});
}

int32_t vocabulary_find(const Vocabulary *vocabulary, Text spelling) {
    if (!vocabulary->slots) {
        return NO_TOKEN;
    }
    uint32_t hash = hash_of(spelling);
    size_t mask = vocabulary->slot_count - 1;
    for (size_t at = hash & mask; vocabulary->slots[at].entry; at = (at + 1) & mask) {
        size_t entry = vocabulary->slots[at].entry - 1;
        if (vocabulary->slots[at].hash == hash &&
            text_equal(vocabulary_spelling(vocabulary, entry), spelling)) {
            return vocabulary->entries.items[entry].id;
        }
    }
    return NO_TOKEN;
}

Text vocabulary_spelling(const Vocabulary *vocabulary, size_t entry) {
    const VocabularyEntry *found = &vocabulary->entries.items[entry];
    return (Text){vocabulary->spellings.data + found->start, found->size};
}

static uint64_t fnv1a_more(uint64_t hash, uint8_t byte) {
    return (hash ^ byte) * 0x100000001b3;
}

/* FNV-1a, because the Python package computes the same without a library. */
uint64_t vocabulary_hash(const Vocabulary *vocabulary, int32_t id_end) {
    uint64_t sum = 0;
    for (size_t entry = 0; entry < vocabulary->entries.count; entry++) {
        uint32_t id = (uint32_t)vocabulary->entries.items[entry].id;
        Text spelling = vocabulary_spelling(vocabulary, entry);
        uint64_t hash = 0xcbf29ce484222325;
        for (size_t i = 0; i < sizeof id; i++) {
            hash = fnv1a_more(hash, (uint8_t)(id >> (8 * i)));
        }
        for (size_t i = 0; i < spelling.size; i++) {
            hash = fnv1a_more(hash, (uint8_t)spelling.data[i]);
        }
        sum += id < (uint32_t)id_end ? hash ^ (hash >> 32) : 0;
    }
    return sum;
}

void vocabulary_free(Vocabulary *vocabulary) {
    buffer_free(&vocabulary->spellings);
    free(vocabulary->entries.items);
    free(vocabulary->slots);
    *vocabulary = (Vocabulary){0};
}
