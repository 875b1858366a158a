/* The methods of strings, mappings and lists. */
#include <utf8proc.h>

#include "builtins.h"

enum { FROM_END = 1, MUST_FIND = 2 };
enum { VIEW_KEYS, VIEW_VALUES, VIEW_ITEMS };
enum { CLASS_SPACE, CLASS_DIGIT, CLASS_LETTER, CLASS_ASCII };

Text jinja_plain_text(Run *run, Value string) {
    if (string.is_markup) {
        jinja_fail(run, "this use of a string marked 'safe' is not supported");
    }
    return string.text;
}

Value jinja_builtin_strip(const Call *call) {
    Run *run = call->run;
    Value self = jinja_to_string(run, call->self);
    bool is_given = jinja_is_given(call->arguments[0]);
    Text characters = is_given ? jinja_as_text(run, call->arguments[0]) : text_of("");
    return jinja_string_from(self, jinja_strip(run, self.text, is_given ? &characters : NULL,
                                               (StripSides)call->variant));
}

Value jinja_builtin_change_case(const Call *call) {
    Value self = jinja_to_string(call->run, call->self);
    Text changed = jinja_change_case(call->run, self.text, (LetterCase)call->variant);
    return call->variant == CASE_JINJA_TITLE ? jinja_string(changed)
                                             : jinja_string_from(self, changed);
}

Value jinja_builtin_has_case(const Call *call) {
    Text text = jinja_to_string(call->run, call->self).text;
    jinja_spend(call->run, text.size);
    bool has_lower = false;
    bool has_upper = false;
    for (size_t at = 0; at < text.size;) {
        int32_t code = jinja_next_character(text, &at);
        bool is_both = utf8proc_category(code) == UTF8PROC_CATEGORY_LT;
        has_lower |= is_both || jinja_is_lower(code);
        has_upper |= is_both || jinja_is_upper(code);
    }
    return jinja_boolean(has_lower != has_upper && has_upper == (call->variant == CASE_UPPER));
}

/* A count that is left out or negative sets no limit. */
static int64_t limit_of(Run *run, Value count) {
    return count.kind == KIND_ABSENT || jinja_as_integer(run, count) < 0 ? INT64_MAX
                                                                         : count.integer;
}

Value jinja_builtin_replace(const Call *call) {
    Run *run = call->run;
    Text rest = jinja_plain_text(run, call->self);
    Text old = jinja_as_text(run, call->arguments[0]);
    Text replacement = jinja_as_text(run, call->arguments[1]);
    int64_t limit = limit_of(run, call->arguments[2]);
    size_t start = run->output->size;
    for (int64_t done = 0; done < limit; done++) {
        size_t at = jinja_find(run, rest, old);
        if (old.size == 0 && done > 0) { /* the empty string stands between all characters */
            at = rest.size > 0 ? jinja_character_offset(run, rest, 1) : NOT_FOUND;
        }
        if (at == NOT_FOUND) {
            break;
        }
        jinja_write(run, jinja_part(rest, 0, at));
        jinja_write(run, replacement);
        rest = jinja_part(rest, at + old.size, rest.size);
    }
    jinja_write(run, rest);
    return jinja_string(jinja_take(run, start));
}

static Text separator_of(Run *run, Value value) {
    if (jinja_as_text(run, value).size == 0) {
        jinja_fail(run, "the separator is empty");
    }
    return value.text;
}

/* The first or last `separator`, or white space if it is NULL; starts at NOT_FOUND for none. */
static ByteRange find_separator(Run *run, Text text, const Text *separator, bool from_end) {
    if (separator) {
        size_t at = (from_end ? jinja_find_last : jinja_find)(run, text, *separator);
        return (ByteRange){at, at + separator->size};
    }
    for (size_t at = from_end ? text.size : 0; from_end ? at > 0 : at < text.size;) {
        size_t before = at;
        jinja_spend(run, 1);
        if (jinja_is_space(from_end ? jinja_previous_character(text, &at)
                                    : jinja_next_character(text, &at))) {
            return (ByteRange){MIN(before, at), MAX(before, at)};
        }
    }
    return (ByteRange){NOT_FOUND, NOT_FOUND};
}

static Value split(const Call *call) {
    Run *run = call->run;
    bool from_end = call->variant == FROM_END;
    bool at_spaces = !jinja_is_given(call->arguments[0]);
    Text separator = at_spaces ? text_of("") : separator_of(run, call->arguments[0]);
    Text rest = call->self.text;
    List pieces = {0};
    for (int64_t left = limit_of(run, call->arguments[1]);; left--) {
        if (at_spaces) {
            rest = jinja_strip(run, rest, NULL, from_end ? STRIP_RIGHT : STRIP_LEFT);
        }
        ByteRange found = find_separator(run, rest, at_spaces ? NULL : &separator, from_end);
        if (left == 0 || found.start == NOT_FOUND) {
            break;
        }
        Text before = jinja_part(rest, 0, found.start);
        Text after = jinja_part(rest, found.end, rest.size);
        jinja_append(run, &pieces, jinja_string_from(call->self, from_end ? after : before));
        rest = from_end ? before : after;
    }
    if (!at_spaces || rest.size > 0) {
        jinja_append(run, &pieces, jinja_string_from(call->self, rest));
    }
    Value list = jinja_sequence(KIND_LIST, pieces);
    return from_end ? jinja_slice(run, list, jinja_none(), jinja_none(), jinja_integer(-1)) : list;
}

static Value partition(const Call *call) {
    Text text = call->self.text;
    Text separator = separator_of(call->run, call->arguments[0]);
    ByteRange found = find_separator(call->run, text, &separator, call->variant == FROM_END);
    if (found.start == NOT_FOUND) {
        found.start = found.end = call->variant == FROM_END ? 0 : text.size;
    }
    size_t edges[] = {0, found.start, found.end, text.size};
    List parts = jinja_new_list(call->run, COUNT_OF(edges) - 1);
    for (size_t i = 0; i + 1 < COUNT_OF(edges); i++) {
        parts.items[i] = jinja_string_from(call->self, jinja_part(text, edges[i], edges[i + 1]));
    }
    return jinja_sequence(KIND_TUPLE, parts);
}

static Value split_lines(const Call *call) {
    List lines = {0};
    for (Text rest = call->self.text; rest.size > 0;) {
        Text line;
        Text ending = jinja_next_line(call->run, &rest, &line);
        line.size += jinja_is_true(call->arguments[0]) ? ending.size : 0;
        jinja_append(call->run, &lines, jinja_string_from(call->self, line));
    }
    return jinja_sequence(KIND_LIST, lines);
}

/* The part of the string between a search's optional second and third arguments. False where they
 * cross, since not even the empty string is found there. */
static bool searched_part(const Call *call, Text *part) {
    Value start = call->arguments[1];
    Value end = call->arguments[2];
    *part = call->self.text;
    if (!jinja_is_given(start) && !jinja_is_given(end)) {
        return true;
    }
    Text head = jinja_slice(call->run, call->self, jinja_none(), end, jinja_none()).text;
    *part = jinja_slice(call->run, call->self, start, end, jinja_none()).text;
    return part->data <= head.data + head.size &&
           (!jinja_is_given(start) || start.integer <= jinja_length(call->run, call->self));
}

static bool has_affix(Run *run, Text text, Value affix, bool at_end) {
    jinja_spend_bytes(run, jinja_as_text(run, affix).size);
    return at_end ? jinja_ends_with(text, affix.text) : text_starts_with(text, affix.text);
}

static Value starts_or_ends_with(const Call *call) {
    Text text;
    bool is_open = searched_part(call, &text);
    Value wanted = call->arguments[0];
    List affixes = wanted.kind == KIND_TUPLE ? wanted.list : (List){&wanted, 1};
    for (size_t i = 0; i < affixes.count; i++) {
        if (has_affix(call->run, text, affixes.items[i], call->variant == FROM_END) && is_open) {
            return jinja_boolean(true);
        }
    }
    return jinja_boolean(false);
}

static Value remove_affix(const Call *call) {
    Text text = call->self.text;
    bool at_end = call->variant == FROM_END;
    if (has_affix(call->run, text, call->arguments[0], at_end)) {
        size_t size = call->arguments[0].text.size;
        text = at_end ? jinja_part(text, 0, text.size - size) : jinja_part(text, size, text.size);
    }
    return jinja_string_from(call->self, text);
}

static Value find(const Call *call) {
    Text wanted = jinja_as_text(call->run, call->arguments[0]);
    Text part;
    size_t at = searched_part(call, &part)
                    ? find_separator(call->run, part, &wanted, call->variant & FROM_END).start
                    : NOT_FOUND;
    if (at == NOT_FOUND && (call->variant & MUST_FIND)) {
        jinja_fail(call->run, "the string lacks '%s'", jinja_shown(call->run, wanted));
    }
    if (at == NOT_FOUND) {
        return jinja_integer(-1);
    }
    Text before = jinja_part(call->self.text, 0, (size_t)(part.data - call->self.text.data) + at);
    return jinja_integer(jinja_count_characters(call->run, before));
}

static Value count_parts(const Call *call) {
    Text wanted = jinja_as_text(call->run, call->arguments[0]);
    Text rest;
    if (!searched_part(call, &rest)) {
        return jinja_integer(0);
    }
    if (wanted.size == 0) {
        return jinja_integer(jinja_count_characters(call->run, rest) + 1);
    }
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_find(call->run, rest, wanted)) != NOT_FOUND; count++) {
        rest = jinja_part(rest, at + wanted.size, rest.size);
    }
    return jinja_integer(count);
}

static Value join_strings(const Call *call) {
    Run *run = call->run;
    Text separator = jinja_plain_text(run, call->self);
    List list = jinja_items(run, call->arguments[0]);
    jinja_spend(run, list.count);
    size_t start = run->output->size;
    for (size_t i = 0; i < list.count; i++) {
        jinja_write(run, i > 0 ? separator : text_of(""));
        jinja_write(run, jinja_as_text(run, list.items[i]));
    }
    return jinja_string(jinja_take(run, start));
}

static bool is_in_class(Run *run, int32_t code, int class) {
    utf8proc_category_t category = utf8proc_category(code);
    switch (class) {
    case CLASS_SPACE:
        return jinja_is_space(code);
    case CLASS_DIGIT:
        if (category == UTF8PROC_CATEGORY_NO) { /* some are digits, and utf8proc cannot say which */
            jinja_fail(run, "'isdigit' is not supported for U+%04X", (unsigned)code);
        }
        return category == UTF8PROC_CATEGORY_ND;
    case CLASS_LETTER:
        return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
    default:
        return code < 0x80;
    }
}

static Value is_all_in_class(const Call *call) {
    Text text = call->self.text;
    bool all = text.size > 0 || call->variant == CLASS_ASCII;
    for (size_t at = 0; all && at < text.size;) {
        jinja_spend(call->run, 1);
        all = is_in_class(call->run, jinja_next_character(text, &at), call->variant);
    }
    return jinja_boolean(all);
}

const Builtin jinja_string_methods[] = {
    {"strip", jinja_builtin_strip, STRIP_BOTH, 0, {"chars"}},
    {"lstrip", jinja_builtin_strip, STRIP_LEFT, 0, {"chars"}},
    {"rstrip", jinja_builtin_strip, STRIP_RIGHT, 0, {"chars"}},
    {"startswith", starts_or_ends_with, 0, 1, {"prefix", "start", "end"}},
    {"endswith", starts_or_ends_with, FROM_END, 1, {"suffix", "start", "end"}},
    {"split", split, 0, 0, {"sep", "maxsplit"}},
    {"rsplit", split, FROM_END, 0, {"sep", "maxsplit"}},
    {"splitlines", split_lines, 0, 0, {"keepends"}},
    {"partition", partition, 0, 1, {"sep"}},
    {"rpartition", partition, FROM_END, 1, {"sep"}},
    {"removeprefix", remove_affix, 0, 1, {"prefix"}},
    {"removesuffix", remove_affix, FROM_END, 1, {"suffix"}},
    {"replace", jinja_builtin_replace, 0, 2, {"old", "new", "count"}},
    {"find", find, 0, 1, {"sub", "start", "end"}},
    {"rfind", find, FROM_END, 1, {"sub", "start", "end"}},
    {"index", find, MUST_FIND, 1, {"sub", "start", "end"}},
    {"rindex", find, FROM_END | MUST_FIND, 1, {"sub", "start", "end"}},
    {"count", count_parts, 0, 1, {"sub", "start", "end"}},
    {"join", join_strings, 0, 1, {"iterable"}},
    {"format", jinja_builtin_format, 0, ANY_ARGUMENTS, {0}},
    {"lower", jinja_builtin_change_case, CASE_LOWER, 0, {0}},
    {"upper", jinja_builtin_change_case, CASE_UPPER, 0, {0}},
    {"capitalize", jinja_builtin_change_case, CASE_CAPITALIZED, 0, {0}},
    {"title", jinja_builtin_change_case, CASE_TITLE, 0, {0}},
    {"islower", jinja_builtin_has_case, CASE_LOWER, 0, {0}},
    {"isupper", jinja_builtin_has_case, CASE_UPPER, 0, {0}},
    {"isspace", is_all_in_class, CLASS_SPACE, 0, {0}},
    {"isdigit", is_all_in_class, CLASS_DIGIT, 0, {0}},
    {"isalpha", is_all_in_class, CLASS_LETTER, 0, {0}},
    {"isascii", is_all_in_class, CLASS_ASCII, 0, {0}},
    {0},
};

static Value get(const Call *call) {
    jinja_require_key(call->run, call->arguments[0]);
    const Value *found = jinja_lookup(call->run, call->self.mapping, call->arguments[0]);
    if (found) {
        return *found;
    }
    return call->arguments[1].kind == KIND_ABSENT ? jinja_none() : call->arguments[1];
}

static Value view(const Call *call) {
    const Mapping *mapping = call->self.mapping;
    List list = call->variant == VIEW_ITEMS ? jinja_pairs(call->run, mapping)
                                            : jinja_items(call->run, call->self);
    for (size_t i = 0; call->variant == VIEW_VALUES && i < list.count; i++) {
        list.items[i] = mapping->entries[i].value;
    }
    return jinja_sequence(KIND_VIEW, list);
}

/* Nothing can change it, so it is its own copy. */
static Value copy(const Call *call) {
    return call->self;
}

const Builtin jinja_mapping_methods[] = {
    {"get", get, 0, 1, {"key", "default"}},
    {"items", view, VIEW_ITEMS, 0, {0}},
    {"keys", view, VIEW_KEYS, 0, {0}},
    {"values", view, VIEW_VALUES, 0, {0}},
    {"copy", copy, 0, 0, {0}},
    {0},
};

static Value search_list(const Call *call) {
    int64_t count = 0;
    for (size_t i = 0; i < call->self.list.count; i++) {
        count += jinja_equal(call->run, call->self.list.items[i], call->arguments[0]);
        if (count > 0 && call->variant == MUST_FIND) {
            return jinja_integer((int64_t)i);
        }
    }
    if (call->variant == MUST_FIND) {
        jinja_fail(call->run, "the value is not in the list");
    }
    return jinja_integer(count);
}

const Builtin jinja_list_methods[] = {
    {"count", search_list, 0, 1, {"value"}},
    {"index", search_list, MUST_FIND, 1, {"value"}},
    {"copy", copy, 0, 0, {0}},
    {0},
};
