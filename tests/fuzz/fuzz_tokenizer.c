/* An input is a byte that picks a tokenizer, an edit to its files, and a sample that is both
 * encoded as text and decoded as ids:
 *
 *   choice, place (2 bytes), bytes to remove, bytes to insert; the insertion; the sample */
#include <stdio.h>
#include <unistd.h>

#include "../../src/text/tokenizer/characters.h"
#include "../../src/text/tokenizer/pattern.h"
#include "llmbatch/base/file.h"
#include "llmbatch/text/tokenizer.h"

enum { HEADER_SIZE = 5 };

#define JSON(...) #__VA_ARGS__

/* clang-format off */
#define ADDED_AND_TEMPLATE JSON(                                                                   \
    "added_tokens": [{"content": "<s>", "special": true}, {"content": "ba", "single_word": true},  \
        {"content": " b", "lstrip": true, "normalized": false}, {"content": "\n", "rstrip": true}],\
    "post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [1]}},        \
        "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]},)

#define MODEL(options) "\"model\": {" options JSON(, "type": "BPE",                                \
    "vocab": {"<unk>": 0, "a": 1, "b": 2, "ab": 3, "aa": 4, "Ġ": 5, "Ġa": 6, "▁": 7, "▁a": 8,      \
        "a▁": 9, "<0xC3>": 10, "<0xA9>": 11, "Ã": 12, "©": 13, "aaa": 14, "\t": 15},               \
    "merges": [["a", "b"], "a a", ["Ġ", "a"], "▁ a", "a ▁", "aa a"]) "}"

#define TOKENIZER(steps, model) "{" ADDED_AND_TEMPLATE steps "," MODEL(model) "}"

static const char *const tokenizers[] = {
    TOKENIZER(JSON(
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": {"type": "Sequence",
            "pretokenizers": [{"type": "Digits"}, {"type": "ByteLevel"}]},
        "decoder": {"type": "ByteLevel"}),
        JSON("ignore_merges": true)),
    TOKENIZER(JSON(
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"Regex": " +|\\b"}, "content": "▁"}, {"type": "NFD"}]},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
            {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1}]}),
        JSON("byte_fallback": true, "fuse_unk": true, "unk_token": "<unk>")),
    TOKENIZER(JSON(
        "normalizer": {"type": "Replace", "pattern": {"String": "x"}, "content": ""},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [
            {"type": "Split", "pattern": {"Regex": "\\p{P}|1*"}, "behavior": "MergedWithNext"},
            {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}]},
        "decoder": {"type": "Metaspace", "replacement": "▁"}),
        JSON("unk_token": "<unk>")),
};

static const char *const configs[] = {
    JSON({}),
    JSON({"tokenizer_class": "Qwen2Tokenizer", "additional_special_tokens": ["ab"],
          "a_token": "bb"}),
    JSON({"tokenizer_class": "LlamaTokenizerFast", "legacy": true, "eos_token": {"content": "<e>"},
          "added_tokens_decoder": {"16": {"content": "<e>", "lstrip": true}}}),
    JSON({"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": {"x": "<x>"},
          "fix_mistral_regex": true, "split_special_tokens": true}),
};
/* clang-format on */

static char folder[] = "/tmp/fuzz_tokenizer.XXXXXX";
static const char *const file_names[] = {"tokenizer.json", "tokenizer_config.json"};

typedef struct {
    size_t place, removed;
    Text inserted;
} Edit;

static void remove_folder(void) {
    for (size_t i = 0; i < COUNT_OF(file_names); i++) {
        char *path = path_join(folder, file_names[i]);
        (void)unlink(path);
        free(path);
    }
    (void)rmdir(folder);
}

static void write_edited(const char *name, const char *source, Edit edit) {
    size_t size = strlen(source);
    size_t place = edit.place % size;
    Buffer content = {0};
    buffer_append(&content, source, place);
    buffer_append_text(&content, edit.inserted);
    buffer_append_text(&content, text_of(source + MIN(place + edit.removed, size)));
    char *path = path_join(folder, name);
    (void)unlink(path); /* file systems flush a file that is written over */
    FILE *file = fopen(path, "wb");
    REQUIRE(file && fwrite(content.data, 1, content.size, file) == content.size);
    REQUIRE(fclose(file) == 0);
    free(path);
    buffer_free(&content);
}

static void check_decoding(const Tokenizer *tokenizer, const TokenList *ids, unsigned flags) {
    Buffer text = {0};
    tokenizer_decode(tokenizer, ids->items, ids->count, flags, &text);
    REQUIRE(characters_valid_size(buffer_text(&text)) == text.size);
    buffer_free(&text);
}

static bool is_edge(Text text, size_t at) {
    return at == text.size || (at < text.size && !byte_continues_character(text.data[at]));
}

static void check_sample(const Tokenizer *tokenizer, Text sample) {
    Text text = {sample.data, characters_valid_size(sample)};
    Encoder *encoder = encoder_create(tokenizer);
    TokenList ids = {0};
    ByteRangeList sources = {0};
    Error error;
    if (encoder_encode(encoder, text, true, &ids, &sources, &error)) {
        REQUIRE(sources.count == ids.count);
        for (size_t i = 0; i < ids.count; i++) {
            ByteRange source = sources.items[i];
            REQUIRE(ids.items[i] >= 0 && ids.items[i] < tokenizer_size(tokenizer));
            REQUIRE(source.start <= source.end);
            REQUIRE(is_edge(text, source.start) && is_edge(text, source.end));
        }
        check_decoding(tokenizer, &ids, 0);
    }
    ids.count = 0;
    for (size_t i = 0; i < sample.size; i++) {
        ARRAY_PUSH(&ids, (uint8_t)sample.data[i] % 24 - 1);
    }
    check_decoding(tokenizer, &ids, sample.size % 4);
    free(ids.items);
    free(sources.items);
    encoder_free(encoder);
}

/* The patterns that are matched by hand cut where Oniguruma does. */
static void check_word_pattern(size_t choice, Text text) {
    static const char *const sources[] = {WORDS_OF_GPT2, WORDS_OF_LLAMA3, WORDS_OF_QWEN2,
                                          WORDS_OF_TEKKEN};
    static Pattern in_groups[COUNT_OF(sources)]; /* so spelled, they go to Oniguruma */
    const char *source = sources[choice % COUNT_OF(sources)];
    Pattern *pattern = &in_groups[choice % COUNT_OF(sources)];
    Error error;
    if (!pattern->regex) {
        char *grouped = string_format("(?:%s)", source);
        REQUIRE(pattern_set_regex(pattern, text_of(grouped), &error));
        free(grouped);
    }
    WordMatcher *match_word = word_matcher_for(text_of(source));
    PatternSearch search = {0};
    pattern_search_start(&search, pattern, text);
    for (ByteRange match = {0}; match.end < text.size;) {
        size_t start = match.end;
        REQUIRE(pattern_search_next(&search, &match, &error));
        REQUIRE(match.start == start && match.end == match_word(text, start));
    }
    pattern_search_free(&search);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_folder;
    if (!has_folder) {
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
        has_folder = true;
    }
    if (size < HEADER_SIZE) {
        return 0;
    }
    Text rest = {(const char *)data + HEADER_SIZE, size - HEADER_SIZE};
    Edit edits[2] = {0}; /* for each file; half the inputs edit neither */
    size_t edited = data[0] >> 6;
    if (edited < COUNT_OF(edits)) {
        Text inserted = {rest.data, MIN(data[4], rest.size)};
        edits[edited] = (Edit){(size_t)data[1] << 8 | data[2], data[3], inserted};
        rest = (Text){rest.data + inserted.size, rest.size - inserted.size};
    }
    write_edited(file_names[0], tokenizers[(data[0] & 7) % COUNT_OF(tokenizers)], edits[0]);
    write_edited(file_names[1], configs[(data[0] >> 3 & 7) % COUNT_OF(configs)], edits[1]);
    Error error;
    Tokenizer *tokenizer = tokenizer_load(folder, &error);
    REQUIRE(tokenizer || edited < COUNT_OF(edits));
    if (tokenizer) {
        check_sample(tokenizer, rest);
    }
    tokenizer_free(tokenizer);
    check_word_pattern(data[1], (Text){rest.data, characters_valid_size(rest)});
    return 0;
}
