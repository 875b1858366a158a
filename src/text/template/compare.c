/* Equality, order and membership. */
#include "value.h"

/* Exact for every 64-bit integer, which a double is not. */
static long double exact_number(Value value) {
    return value.kind == KIND_FLOAT ? (long double)value.real : (long double)value.integer;
}

static size_t count_equal_items(Run *run, List left, List right) {
    size_t count = 0;
    jinja_descend(run);
    while (count < MIN(left.count, right.count) &&
           jinja_equal(run, left.items[count], right.items[count])) {
        count++;
    }
    jinja_ascend(run);
    return count;
}

static bool mappings_equal(Run *run, const Mapping *left, const Mapping *right) {
    bool equal = left->count == right->count;
    jinja_descend(run);
    for (size_t i = 0; equal && left != right && i < left->count; i++) {
        const Value *other = jinja_lookup(run, right, left->entries[i].key);
        equal = other && jinja_equal(run, left->entries[i].value, *other);
    }
    jinja_ascend(run);
    return equal;
}

bool jinja_equal(Run *run, Value left, Value right) {
    jinja_spend(run, 1);
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return exact_number(left) == exact_number(right);
    }
    if (left.kind != right.kind) {
        return false;
    }
    switch (left.kind) {
    case KIND_UNDEFINED:
    case KIND_NONE:
        return true;
    case KIND_STRING:
        jinja_spend(run, left.text.size == right.text.size ? left.text.size / 16 : 0);
        return text_equal(left.text, right.text);
    case KIND_LIST:
    case KIND_TUPLE:
    case KIND_RANGE:
        return left.list.count == right.list.count &&
               count_equal_items(run, left.list, right.list) == left.list.count;
    case KIND_MAPPING:
        return mappings_equal(run, left.mapping, right.mapping);
    case KIND_NAMESPACE:
        return left.mapping == right.mapping;
    default:
        jinja_refuse(run, "compare", left);
    }
}

static bool is_less(Run *run, Value left, Value right, bool or_equal) {
    if (jinja_is_number(left) && jinja_is_number(right)) {
        return or_equal ? exact_number(left) <= exact_number(right)
                        : exact_number(left) < exact_number(right);
    }
    if (left.kind == KIND_STRING && right.kind == KIND_STRING) {
        size_t common = MIN(left.text.size, right.text.size);
        jinja_spend_bytes(run, common);
        int order = memcmp(left.text.data, right.text.data, common);
        return order != 0 ? order < 0 : left.text.size < right.text.size + or_equal;
    }
    if (left.kind != right.kind || (left.kind != KIND_LIST && left.kind != KIND_TUPLE)) {
        jinja_fail(run, "cannot order %s and %s", jinja_kind_name(left), jinja_kind_name(right));
    }
    size_t same = count_equal_items(run, left.list, right.list);
    if (same == MIN(left.list.count, right.list.count)) {
        return left.list.count < right.list.count + or_equal;
    }
    jinja_descend(run);
    bool less = is_less(run, left.list.items[same], right.list.items[same], or_equal);
    jinja_ascend(run);
    return less;
}

static bool contains(Run *run, Value container, Value wanted) {
    if (container.kind == KIND_STRING) {
        return jinja_find(run, container.text, jinja_as_text(run, wanted)) != NOT_FOUND;
    }
    if (container.kind == KIND_MAPPING) {
        jinja_require_key(run, wanted);
        return jinja_lookup(run, container.mapping, wanted) != NULL;
    }
    List list = jinja_items(run, container);
    for (size_t i = 0; i < list.count; i++) {
        if (jinja_equal(run, list.items[i], wanted)) {
            if (container.kind == KIND_GENERATOR) {
                *container.remaining = (List){list.items + i + 1, list.count - i - 1};
            }
            return true;
        }
    }
    return false;
}

bool jinja_compare(Run *run, Operator comparison, Value left, Value right) {
    switch (comparison) {
    case OPERATOR_EQUAL:
    case OPERATOR_NOT_EQUAL:
        return jinja_equal(run, left, right) == (comparison == OPERATOR_EQUAL);
    case OPERATOR_LESS:
    case OPERATOR_LESS_OR_EQUAL:
        return is_less(run, left, right, comparison == OPERATOR_LESS_OR_EQUAL);
    case OPERATOR_GREATER:
    case OPERATOR_GREATER_OR_EQUAL:
        return is_less(run, /*left=*/right, /*right=*/left,
                       comparison == OPERATOR_GREATER_OR_EQUAL);
    default:
        return contains(run, right, left) == (comparison == OPERATOR_IN);
    }
}

/* A merge sort of our own: qsort() is not stable, and a comparison may jump out of it. */
void jinja_sort(Run *run, Entry *entries, size_t count, bool descending) {
    Entry *merged = jinja_allocate(run, count, sizeof *merged);
    Operator precedes = descending ? OPERATOR_GREATER : OPERATOR_LESS;
    for (size_t width = 1; width < count; width *= 2) {
        jinja_spend(run, count);
        for (size_t start = 0; start < count; start += 2 * width) {
            size_t middle = MIN(start + width, count);
            size_t end = MIN(middle + width, count);
            size_t first = start;
            size_t second = middle;
            for (size_t at = start; at < end; at++) {
                bool takes_second =
                    first == middle ||
                    (second < end &&
                     jinja_compare(run, precedes, entries[second].key, entries[first].key));
                merged[at] = entries[takes_second ? second++ : first++];
            }
        }
        memcpy(entries, merged, count * sizeof *merged);
    }
}
