#include "stop_strings.h"

size_t stop_strings_find(const json_t *stops, Text text, size_t exempt_size) {
    size_t earliest = text.size;
    for (size_t i = 0; i < json_array_size(stops); i++) {
        Text stop = json_text(json_array_get(stops, i));
        size_t start = MIN(MAX(exempt_size + 1, stop.size) - stop.size, text.size);
        const char *found = memmem(text.data + start, text.size - start, stop.data, stop.size);
        if (found) {
            earliest = MIN(earliest, (size_t)(found - text.data));
        }
    }
    return earliest;
}

/* Whether `stop` ends in the text after its first `old_size` bytes. */
static bool ends_after(Text text, size_t old_size, Text stop) {
    for (size_t end = MAX(old_size + 1, stop.size); end <= text.size; end++) {
        if (text.data[end - 1] == stop.data[stop.size - 1] &&
            memcmp(text.data + end - stop.size, stop.data, stop.size) == 0) {
            return true;
        }
    }
    return false;
}

bool stop_strings_advance(const json_t *stops, Buffer *recent, Text token) {
    size_t old_size = recent->size;
    buffer_append_text(recent, token);
    size_t longest = 0;
    for (size_t i = 0; i < json_array_size(stops); i++) {
        Text stop = json_text(json_array_get(stops, i));
        if (ends_after(buffer_text(recent), old_size, stop)) {
            return true;
        }
        longest = MAX(longest, stop.size);
    }
    if (recent->size > longest) {
        memmove(recent->data, recent->data + recent->size - longest, longest);
        buffer_truncate(recent, longest);
    }
    return false;
}
