#include "normal_form.h"

#include "characters.h"

enum { LONGEST_DECOMPOSITION = 18 }; /* of U+FDFA */

/* A character and those that may move or combine with it. */
typedef struct {
    ByteRange range;
    ARRAY(int32_t) codes; /* decomposed */
    ARRAY(uint64_t) keys;
    Buffer result;
} Cluster;

static bool may_join_previous(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    bool is_hangul_vowel_or_final = code >= 0x1161 && code <= 0x11c2;
    return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
           is_hangul_vowel_or_final;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static uint64_t combining_class(int32_t code) {
    return (uint64_t)utf8proc_get_property(code)->combining_class;
}

/* A stable sort of each run of marks by class; utf8proc's own takes quadratic time. */
static void order_marks(Cluster *cluster) {
    enum { CODE_BITS = 21, CLASS_SHIFT = 56 };
    int32_t *codes = cluster->codes.items;
    for (size_t start = 0; start < cluster->codes.count; start += cluster->keys.count + 1) {
        cluster->keys.count = 0;
        for (size_t at = start; at < cluster->codes.count && combining_class(codes[at]); at++) {
            ARRAY_PUSH(&cluster->keys, combining_class(codes[at]) << CLASS_SHIFT | at << CODE_BITS |
                                           (uint64_t)codes[at]);
        }
        if (cluster->keys.count > 1) {
            qsort(cluster->keys.items, cluster->keys.count, sizeof(uint64_t), compare_keys);
            for (size_t i = 0; i < cluster->keys.count; i++) {
                codes[start + i] = (int32_t)(cluster->keys.items[i] & ((1U << CODE_BITS) - 1));
            }
        }
    }
}

static void finish_cluster(Cluster *cluster, NormalForm form, Rewrite *rewrite) {
    Text before = piece_part(&rewrite->input, cluster->range).text;
    ptrdiff_t count = (ptrdiff_t)cluster->codes.count;
    bool is_plain =
        count == 0 || (count == 1 && cluster->codes.items[0] == character_at(before.data).code);
    if (!is_plain) {
        order_marks(cluster);
        if (form.composed) {
            count = utf8proc_normalize_utf32(cluster->codes.items, count,
                                             UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        }
        buffer_truncate(&cluster->result, 0);
        for (ptrdiff_t i = 0; i < count; i++) {
            character_append(&cluster->result, cluster->codes.items[i]);
        }
        if (!text_equal(before, buffer_text(&cluster->result))) {
            rewrite_replace(rewrite, cluster->range, buffer_text(&cluster->result));
        }
    }
    cluster->codes.count = 0;
}

static void add_character(Cluster *cluster, size_t at, Character character, NormalForm form,
                          Rewrite *rewrite) {
    int32_t parts[LONGEST_DECOMPOSITION];
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0);
    ptrdiff_t count =
        utf8proc_decompose_char(character.code, parts, LONGEST_DECOMPOSITION, options, NULL);
    REQUIRE(count > 0 && count <= LONGEST_DECOMPOSITION);
    if (!may_join_previous(parts[0])) {
        finish_cluster(cluster, form, rewrite);
    }
    cluster->range.start = cluster->codes.count > 0 ? cluster->range.start : at;
    cluster->range.end = at + character.size;
    for (ptrdiff_t i = 0; i < count; i++) {
        ARRAY_PUSH(&cluster->codes, parts[i]);
    }
}

/* Skips ASCII, but for a last character that a mark may follow. */
static size_t skip_ascii(Text text, size_t at) {
    size_t end = at;
    while (end < text.size && (uint8_t)text.data[end] < 0x80) {
        end++;
    }
    return end > at && end < text.size ? end - 1 : end;
}

void normal_form_apply(NormalForm form, Rewrite *rewrite) {
    Text text = rewrite->input.text;
    Cluster cluster = {0};
    for (size_t at = skip_ascii(text, 0); at < text.size;) {
        Character character = character_at(text.data + at);
        if (character_is_inert(character.code)) {
            finish_cluster(&cluster, form, rewrite);
        } else {
            add_character(&cluster, at, character, form, rewrite);
        }
        at = skip_ascii(text, at + character.size);
    }
    finish_cluster(&cluster, form, rewrite);
    free(cluster.codes.items);
    free(cluster.keys.items);
    buffer_free(&cluster.result);
}
