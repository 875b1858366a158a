/* tokenizer_probe FOLDER REQUESTS: answers each line of JSON in the file with a line of JSON.
 *
 *   "text"    gives {"ids", "offsets", "text", "plain"}, or {"error"}
 *   [1, 2]    gives {"ids", "text", "plain"}
 *
 * "offsets" has the start and end of each token's source, in characters. "text" is the decoding,
 * and "plain" the decoding without special tokens. A tokenizer that is refused gives exit 2. */
#include <stdio.h>

#include "llmbatch/base/file.h"
#include "llmbatch/base/json.h"
#include "llmbatch/base/log.h"
#include "llmbatch/text/tokenizer.h"

typedef struct {
    Tokenizer *tokenizer;
    Encoder *encoder;
    TokenList ids;
    ByteRangeList sources;
    Buffer line;
} Probe;

static json_t *offsets_in(Text text, const ByteRangeList *sources) {
    /* A place inside a character is -1, which equals no expected offset. */
    int64_t *characters = NEW_ARRAY(int64_t, text.size + 1);
    for (size_t at = 0, count = 0; at <= text.size; at++) {
        bool is_inside = at < text.size && (text.data[at] & 0xc0) == 0x80;
        characters[at] = is_inside ? -1 : (int64_t)count++;
    }
    json_t *offsets = json_array();
    for (size_t i = 0; i < sources->count; i++) {
        json_push(offsets, json_integer(characters[sources->items[i].start]));
        json_push(offsets, json_integer(characters[sources->items[i].end]));
    }
    free(characters);
    return offsets;
}

static json_t *decoded(const Probe *probe, unsigned flags) {
    Buffer text = {0};
    tokenizer_decode(probe->tokenizer, probe->ids.items, probe->ids.count, flags, &text);
    json_t *string = json_stringn(buffer_text(&text).data, text.size);
    buffer_free(&text);
    return string;
}

static json_t *answer(Probe *probe, const json_t *request) {
    json_t *result = json_object();
    Error error;
    probe->ids.count = 0;
    for (size_t i = 0; i < json_array_size(request); i++) {
        ARRAY_PUSH(&probe->ids, (int32_t)json_integer_value(json_array_get(request, i)));
    }
    if (json_is_string(request)) {
        if (!encoder_encode(probe->encoder, json_text(request), true, &probe->ids, &probe->sources,
                            &error)) {
            json_put(result, "error", json_string(error.message));
            return result;
        }
        json_put(result, "offsets", offsets_in(json_text(request), &probe->sources));
    }
    json_t *ids = json_array();
    for (size_t i = 0; i < probe->ids.count; i++) {
        json_push(ids, json_integer(probe->ids.items[i]));
    }
    json_put(result, "ids", ids);
    json_put(result, "text", decoded(probe, 0));
    json_put(result, "plain", decoded(probe, DECODE_SKIP_SPECIAL));
    return result;
}

int main(int argc, char **argv) {
    REQUIRE(argc == 3);
    Error error;
    Buffer requests = {0};
    Probe probe = {.tokenizer = tokenizer_load(argv[1], &error)};
    if (!probe.tokenizer || !file_read(argv[2], &requests, &error)) {
        log_error("%s", error.message);
        tokenizer_free(probe.tokenizer);
        return EXIT_REFUSED;
    }
    probe.encoder = encoder_create(probe.tokenizer);
    for (size_t at = 0; at < requests.size;) {
        size_t size = strcspn(requests.data + at, "\n");
        json_t *request =
            json_loadb(requests.data + at, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
        REQUIRE(request);
        json_t *result = answer(&probe, request);
        buffer_truncate(&probe.line, 0);
        json_write(&probe.line, result, JSON_COMPACT);
        REQUIRE(puts(probe.line.data) >= 0);
        json_decref(request);
        json_decref(result);
        at += size + 1;
    }
    encoder_free(probe.encoder);
    tokenizer_free(probe.tokenizer);
    free(probe.ids.items);
    free(probe.sources.items);
    buffer_free(&probe.line);
    buffer_free(&requests);
    return EXIT_DONE;
}
