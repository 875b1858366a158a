/* The parts of the tokenizer's contract that have no counterpart in Transformers. */
#include "llmbatch/text/tokenizer.h"
#include "unit.h"

enum { UNKNOWN, BOS, EOS, MARK, A, MARK_A, AA, BYTE_C3, BYTE_A9, NO_SUCH_TOKEN, LAST };

static const char settings[] =
    "{'added_tokens': [{'id': 1, 'content': '<s>', 'special': true}],"
    " 'normalizer': {'type': 'NFC'},"
    " 'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': 'first'},"
    " 'post_processor': {'type': 'TemplateProcessing',"
    "   'single': [{'SpecialToken': {'id': 'b'}}, {'Sequence': {'id': 'A'}},"
    "              {'SpecialToken': {'id': 'e'}}],"
    "   'special_tokens': {'b': {'ids': [1]}, 'e': {'ids': [2]}}},"
    " 'decoder': {'type': 'Sequence', 'decoders': ["
    "   {'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'},"
    "   {'type': 'Fuse'}, {'type': 'Strip', 'content': ' ', 'start': 1, 'stop': 0}]},"
    " 'model': {'type': 'BPE', 'byte_fallback': true, 'unk_token': '<unk>',"
    "   'vocab': {'<unk>': 0, '<s>': 1, '</s>': 2, '▁': 3, 'a': 4, '▁a': 5, 'aa': 6,"
    "             '<0xC3>': 7, '<0xA9>': 8, 'z': 10},"
    "   'merges': ['▁ a', 'a a']}}";

static Tokenizer *tokenizer;
static Encoder *encoder;
static TokenList ids;
static ByteRangeList sources;
static Error error;

static void load(void) {
    char *json = string_copy(settings);
    for (char *quote = strchr(json, '\''); quote; quote = strchr(quote, '\'')) {
        *quote = '"';
    }
    free(unit_write_file("tokenizer.json", text_of(json)));
    free(json);
    tokenizer = tokenizer_load(unit_folder(), &error);
    assert_ok(tokenizer, error);
    encoder = encoder_create(tokenizer);
}

static void unload(void) {
    encoder_free(encoder);
    tokenizer_free(tokenizer);
    free(ids.items);
    free(sources.items);
    ids = (TokenList){0};
    sources = (ByteRangeList){0};
}

static void assert_encodes(const char *text, bool add_special, const int32_t *expected,
                           size_t count) {
    assert_ok(encoder_encode(encoder, text_of(text), add_special, &ids, &sources, &error), error);
    ck_assert_uint_eq(ids.count, count);
    ck_assert_uint_eq(sources.count, count);
    for (size_t i = 0; i < count; i++) {
        ck_assert_int_eq(ids.items[i], expected[i]);
    }
}

static void assert_decodes(unsigned flags, const char *expected) {
    Buffer text = {0};
    buffer_append_text(&text, text_of(">"));
    tokenizer_decode(tokenizer, (int32_t[]){-1, MARK_A, NO_SUCH_TOKEN, BOS, BYTE_C3}, 5, flags,
                     &text);
    ck_assert_str_eq(text.data, expected);
    buffer_free(&text);
}

START_TEST(own_tokens_are_added_on_request_and_bos_only_once) {
    assert_encodes("a", false, (int32_t[]){MARK_A}, 1);
    assert_encodes("a", true, (int32_t[]){BOS, MARK_A, EOS}, 3);
    assert_encodes("<s>a", true, (int32_t[]){BOS, A, EOS}, 3);
    ck_assert_uint_eq(sources.items[0].end, 3);
    assert_encodes("", true, (int32_t[]){BOS, EOS}, 2);
}
END_TEST

START_TEST(sources_are_bytes_of_the_text_before_normalising) {
    assert_encodes("e\xcc\x81 a", true, (int32_t[]){BOS, MARK, BYTE_C3, BYTE_A9, MARK_A, EOS}, 6);
    const ByteRange expected[] = {{0, 0}, {0, 3}, {0, 3}, {0, 3}, {3, 5}, {5, 5}};
    ck_assert_mem_eq(sources.items, expected, sizeof expected);
}
END_TEST

START_TEST(broken_text_is_an_error) {
    ck_assert(!encoder_encode(encoder, text_of("a\xc3"), true, &ids, NULL, &error));
    assert_contains(error.message, "not UTF-8 at byte 2");
}
END_TEST

START_TEST(decoding_appends_and_follows_its_flags) {
    assert_decodes(0, ">a<s>\xef\xbf\xbd");
    assert_decodes(DECODE_SKIP_SPECIAL, ">a\xef\xbf\xbd");
    assert_decodes(DECODE_CONTINUATION, "> a<s>\xef\xbf\xbd");
}
END_TEST

START_TEST(tokens_have_their_bytes) {
    ck_assert_int_eq(tokenizer_size(tokenizer), LAST + 1);
    ck_assert(text_equal(tokenizer_token_bytes(tokenizer, MARK_A), text_of(" a")));
    ck_assert(text_equal(tokenizer_token_bytes(tokenizer, BYTE_C3), text_of("\xc3")));
    ck_assert_uint_eq(tokenizer_token_bytes(tokenizer, NO_SUCH_TOKEN).size, 0);
    ck_assert_uint_eq(tokenizer_token_bytes(tokenizer, LAST + 1).size, 0);
    ck_assert(tokenizer_is_special(tokenizer, BOS));
    ck_assert(!tokenizer_is_special(tokenizer, A) && !tokenizer_is_special(tokenizer, -1));
}
END_TEST

/* In quadratic time, none of these would end. */
START_TEST(a_run_of_a_megabyte_is_tokenised) {
    static const struct {
        const char *unit;
        size_t tokens;
    } runs[] = {{"a", 500001}, {" ", 1000000}, {"\xcc\x81\xcc\xa3", 500001}};
    Buffer text = {0};
    while (text.size < 1000000) {
        buffer_append_text(&text, text_of(runs[_i].unit));
    }
    assert_ok(encoder_encode(encoder, buffer_text(&text), false, &ids, &sources, &error), error);
    ck_assert_uint_eq(ids.count, runs[_i].tokens);
    ck_assert_uint_eq(sources.items[sources.count - 1].end, text.size);
    buffer_free(&text);
}
END_TEST

const char *unit_suite(TCase *tests) {
    tcase_add_checked_fixture(tests, load, unload);
    tcase_add_test(tests, own_tokens_are_added_on_request_and_bos_only_once);
    tcase_add_test(tests, sources_are_bytes_of_the_text_before_normalising);
    tcase_add_test(tests, broken_text_is_an_error);
    tcase_add_test(tests, decoding_appends_and_follows_its_flags);
    tcase_add_test(tests, tokens_have_their_bytes);
    tcase_add_loop_test(tests, a_run_of_a_megabyte_is_tokenised, 0, 3);
    return "tokenizer";
}
