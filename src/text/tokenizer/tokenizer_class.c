#include "tokenizer_class.h"

#include "characters.h"
#include "settings.h"
#include "word_patterns.h"

static json_t *plain_step(const char *type) {
    return json_pack("{ss}", "type", type);
}

static json_t *replace_step(const char *pattern, const char *content) {
    return json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", pattern, "content",
                     content);
}

static json_t *split_step(const char *regex) {
    return json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex", regex, "behavior",
                     "Isolated");
}

static json_t *byte_level_step(const json_t *config, bool splits) {
    return json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space",
                     json_is_true(json_object_get(config, "add_prefix_space")), "use_regex",
                     splits);
}

static json_t *sentencepiece_decoder(bool strips) {
    return json_pack("{ss s[ooo{ss ss si}]}", "type", "Sequence", "decoders",
                     replace_step(SPACE_MARK, " "), plain_step("ByteFallback"), plain_step("Fuse"),
                     "type", "Strip", "content", " ", "start", strips ? 1 : 0);
}

static void set_steps(json_t *root, json_t *normalizer, json_t *pre_tokenizer, json_t *decoder) {
    json_put(root, "normalizer", normalizer);
    json_put(root, "pre_tokenizer", pre_tokenizer);
    json_put(root, "decoder", decoder);
}

static void set_model(json_t *root, bool falls_back, const char *unknown) {
    const json_t *model = json_object_get(root, "model");
    json_put(root, "model",
             json_pack("{sO* sO* sO* sb sb ss*}", "type", json_object_get(model, "type"), "vocab",
                       json_object_get(model, "vocab"), "merges", json_object_get(model, "merges"),
                       "byte_fallback", falls_back, "fuse_unk", falls_back, "unk_token", unknown));
}

static const char *unknown_token(const json_t *config) {
    const json_t *token = json_object_get(config, "unk_token");
    return json_string_value(json_is_object(token) ? json_object_get(token, "content") : token);
}

static void rebuild_gpt2(json_t *root, const json_t *config) {
    set_steps(root, json_null(), byte_level_step(config, true), plain_step("ByteLevel"));
    set_model(root, false, NULL);
}

static void rebuild_qwen(json_t *root, const json_t *config, const char *words) {
    json_t *pre_tokenizer = json_pack("{ss s[oo]}", "type", "Sequence", "pretokenizers",
                                      split_step(words), byte_level_step(config, false));
    set_steps(root, plain_step("NFC"), pre_tokenizer, plain_step("ByteLevel"));
    set_model(root, false, NULL);
}

static void rebuild_qwen2(json_t *root, const json_t *config) {
    rebuild_qwen(root, config, WORDS_OF_QWEN2);
}

static void rebuild_qwen3_5(json_t *root, const json_t *config) {
    rebuild_qwen(root, config, WORDS_OF_QWEN3_5);
}

static void rebuild_llama(json_t *root, const json_t *config) {
    bool prepends = !json_is_false(json_object_get(config, "add_prefix_space"));
    const char *scheme = json_is_true(json_object_get(config, "legacy")) ? "always" : "first";
    json_t *metaspace = json_pack("{ss ss ss sb}", "type", "Metaspace", "replacement", SPACE_MARK,
                                  "prepend_scheme", prepends ? scheme : "never", "split", false);
    set_steps(root, json_null(), metaspace, sentencepiece_decoder(prepends));
    set_model(root, true, NULL);
}

/* The class also splits at spaces, of which its normaliser leaves none. */
static void rebuild_gemma(json_t *root, const json_t *config) {
    set_steps(root, replace_step(" ", SPACE_MARK), json_null(), sentencepiece_decoder(false));
    set_model(root, true, unknown_token(config));
}

#define END_OF_TEXT "<|endoftext|>"

static const TokenizerClass plain = {.name = "TokenizersBackend"};
static const TokenizerClass gpt2 = {
    "GPT2Tokenizer",
    {[ROLE_BOS] = END_OF_TEXT, [ROLE_EOS] = END_OF_TEXT, [ROLE_UNK] = END_OF_TEXT},
    .rebuild = rebuild_gpt2,
};
static const TokenizerClass qwen2 = {
    "Qwen2Tokenizer",
    {[ROLE_EOS] = END_OF_TEXT, [ROLE_UNK] = END_OF_TEXT, [ROLE_PAD] = END_OF_TEXT},
    .rebuild = rebuild_qwen2,
    .resets_special_tokens = true,
};
static const TokenizerClass qwen3_5 = {
    "Qwen3_5Tokenizer",
    {[ROLE_EOS] = END_OF_TEXT, [ROLE_UNK] = END_OF_TEXT, [ROLE_PAD] = END_OF_TEXT},
    .rebuild = rebuild_qwen3_5,
};
static const TokenizerClass llama = {
    "LlamaTokenizer",
    {[ROLE_BOS] = "<s>", [ROLE_EOS] = "</s>", [ROLE_UNK] = "<unk>"},
    .rebuild = rebuild_llama,
};
static const TokenizerClass gemma = {
    "GemmaTokenizer",
    {"<bos>", "<eos>", "<unk>", [ROLE_PAD] = "<pad>", [ROLE_MASK] = "<mask>"},
    .rebuild = rebuild_gemma,
};

const char *const token_role_keys[ROLE_COUNT] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                                 "pad_token", "cls_token", "mask_token"};

json_t *tokenizer_class_defaults(const TokenizerClass *chosen) {
    json_t *defaults = json_object();
    for (size_t i = 0; i < ROLE_COUNT; i++) {
        if (chosen->default_tokens[i]) {
            json_put(defaults, token_role_keys[i], json_string(chosen->default_tokens[i]));
        }
    }
    return defaults;
}

static const TokenizerClass *class_named(Text name) {
    static const TokenizerClass *const classes[] = {&plain,   &gpt2,  &qwen2,
                                                    &qwen3_5, &llama, &gemma};
    if (name.size > 4 && strcmp(name.data + name.size - 4, "Fast") == 0) {
        name.size -= 4;
    }
    for (size_t i = 0; i < COUNT_OF(classes); i++) {
        if (text_equal(name, text_of(classes[i]->name))) {
            return classes[i];
        }
    }
    return text_equal(name, text_of("PreTrainedTokenizer")) ? &plain : NULL;
}

typedef struct {
    const char *model_type;
    const TokenizerClass *usual;
    bool overrules; /* the class that the files name */
} ModelClass;

static ModelClass class_of_model(const char *model_type) {
    static const ModelClass models[] = {
        {"mistral", &plain, true},       {"mixtral", &plain, true},
        {"ministral", &plain, true},     {"ministral3", &plain, true},
        {"mistral3", &plain, true},      {"phi3", &plain, true},
        {"qwen2", &qwen2, true},         {"qwen2_moe", &qwen2, false},
        {"qwen3", &qwen2, false},        {"qwen3_moe", &qwen2, false},
        {"gemma", &gemma, false},        {"gemma2", &gemma, false},
        {"gemma3", &gemma, false},       {"gemma3_text", &gemma, false},
        {"gpt2", &gpt2, false},          {"qwen3_next", &qwen2, false},
        {"qwen3_5", &qwen3_5, true},     {"qwen3_5_text", &qwen3_5, true},
        {"qwen3_5_moe", &qwen3_5, true}, {"qwen3_5_moe_text", &qwen3_5, true},
        {"granite", &plain, true},       {"glm4_moe", &plain, true},
        {"minimax_m2", &plain, true},    {"olmo3", &plain, true},
        {"qwen3_vl", &qwen2, false},     {"qwen3_vl_moe", &qwen2, false},
        {"glm4_moe_lite", &plain, true},
    };
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        if (strcmp(model_type, models[i].model_type) == 0) {
            return models[i];
        }
    }
    return (ModelClass){model_type, &plain, false};
}

bool tokenizer_class_may_be_misnamed(const TokenizerClass *chosen) {
    return chosen == &llama;
}

const TokenizerClass *tokenizer_class_choose(const json_t *config, const json_t *model_config,
                                             const json_t *root, Error *error) {
    ModelClass model = class_of_model(setting_name(model_config, "model_type"));
    const json_t *name = json_member(config, "tokenizer_class");
    name = name ? name : json_member(model_config, "tokenizer_class");
    if (!name || model.overrules) {
        return model.usual;
    }
    const TokenizerClass *named = class_named(json_text(name));
    if (!named) {
        error_set(error,
                  "the tokenizer_class \"%s\" is not supported; if tokenizer.json is right as it "
                  "stands, set it to \"PreTrainedTokenizerFast\"",
                  json_text(name).data);
    }
    /* DeepSeek's Llamas name this class for a byte-level tokenizer, which it would ruin.
     * Transformers then takes the file as it is. */
    bool is_misnamed = tokenizer_class_may_be_misnamed(named) &&
                       setting_has_type(json_object_get(root, "decoder"), "ByteLevel");
    return is_misnamed ? &plain : named;
}

bool tokenizer_fix_mistral_regex(json_t *root, const json_t *model_config, Error *error) {
    bool is_sentencepiece = !setting_has_type(json_object_get(root, "decoder"), "ByteLevel");
    const char *version = setting_name(model_config, "transformers_version");
    const char *type = setting_name(model_config, "model_type");
    bool is_mistral = strcmp(type, "mistral") == 0 || strcmp(type, "mistral3") == 0 ||
                      strcmp(type, "ministral") == 0;
    if (is_sentencepiece || json_object_size(model_config) == 0 ||
        (*version && (strtol(version, NULL, 10) >= 5 || !is_mistral))) {
        return true;
    }
    json_t *steps = json_object_get(json_object_get(root, "pre_tokenizer"), "pretokenizers");
    return json_array_set_new(steps, 0, split_step(WORDS_OF_TEKKEN)) == 0 ||
           FAIL(error, "\"fix_mistral_regex\" is supported only for a Sequence of pre-tokenizers");
}
