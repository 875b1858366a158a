#include "stop_strings.h"

size_t stop_strings_find(const json_t *stops, Text text) {
    size_t earliest = text.size;
    for (size_t i = 0; i < json_array_size(stops); i++) {
        Text stop = json_text(json_array_get(stops, i));
        const char *found = memmem(text.data, text.size, stop.data, stop.size);
        if (found) {
            earliest = MIN(earliest, (size_t)(found - text.data));
        }
    }
    return earliest;
}

bool stop_strings_advance(const json_t *stops, Buffer *recent, Text token) {
    buffer_append_text(recent, token);
    if (stop_strings_find(stops, buffer_text(recent)) < recent->size) {
        return true;
    }
    size_t longest = 0;
    for (size_t i = 0; i < json_array_size(stops); i++) {
        longest = MAX(longest, json_string_length(json_array_get(stops, i)));
    }
    if (recent->size > longest) {
        memmove(recent->data, recent->data + recent->size - longest, longest);
        buffer_truncate(recent, longest);
    }
    return false;
}
