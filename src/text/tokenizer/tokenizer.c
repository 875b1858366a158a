#include "llmbatch/text/tokenizer.h"

#include "auto_tokenizer.h"
#include "parts.h"
#include "settings.h"

static bool read_template_token(const Tokenizer *tokenizer, const json_t *step, const char *name,
                                TokenList *list, Error *error) {
    const json_t *ids = NULL;
    const json_t *token = json_object_get(json_object_get(step, "special_tokens"), name);
    if (!setting_list(token, "ids", &ids, error)) {
        return FAIL(error, "\"special_tokens\" has no ids for \"%s\"", name);
    }
    for (size_t i = 0; i < json_array_size(ids); i++) {
        int64_t id = 0;
        if (!json_whole_number(json_array_get(ids, i), 0, tokenizer_size(tokenizer) - 1, &id)) {
            return FAIL(error, "\"%s\" has an id that is not in the vocabulary", name);
        }
        ARRAY_PUSH(list, (int32_t)id);
    }
    return true;
}

static bool read_template(Tokenizer *tokenizer, const json_t *step, Error *error) {
    const json_t *items = NULL;
    if (tokenizer->prefix.count + tokenizer->suffix.count > 0) {
        return FAIL(error, "a second template is not supported");
    }
    bool ok = settings_known(step, "single pair special_tokens", error) &&
              setting_list(step, "single", &items, error);
    int texts = 0;
    for (size_t i = 0; ok && i < json_array_size(items); i++) {
        const json_t *item = json_array_get(items, i);
        const char *name = setting_name(json_object_get(item, "SpecialToken"), "id");
        if (strcmp(setting_name(json_object_get(item, "Sequence"), "id"), "A") == 0) {
            texts++;
        } else {
            TokenList *list = texts > 0 ? &tokenizer->suffix : &tokenizer->prefix;
            ok = read_template_token(tokenizer, step, name, list, error);
        }
    }
    return ok && (texts == 1 || FAIL(error, "\"single\" must hold the Sequence A once"));
}

static bool read_post_processor(void *tokenizer, const json_t *step, Error *error) {
    if (setting_has_type(step, "TemplateProcessing")) {
        return read_template(tokenizer, step, error);
    }
    /* ByteLevel only trims offsets here, and our sources keep their spaces. */
    return setting_has_type(step, "ByteLevel") || FAIL(error, "this step is not supported");
}

static bool read_parts(Tokenizer *tokenizer, const TokenizerFile *file, Error *error) {
    const json_t *root = file->root;
    const Vocabulary *vocabulary = &tokenizer->model.vocabulary;
    /* Transformers pads and truncates only when a call asks for it. */
    if (!settings_known(root,
                        "version truncation padding added_tokens normalizer pre_tokenizer model "
                        "post_processor decoder",
                        error) ||
        !text_steps_read(&tokenizer->steps, root, error)) {
        return false;
    }
    if (!bpe_read(&tokenizer->model, file, tokenizer->steps.byte_level, error)) {
        return FAIL_WITHIN(error, "model");
    }
    if (!added_tokens_read(&tokenizer->added, json_member(root, "added_tokens"), vocabulary,
                           &tokenizer->steps, error)) {
        return FAIL_WITHIN(error, "added token");
    }
    if (!token_decoder_read(&tokenizer->decoder, json_member(root, "decoder"), vocabulary,
                            &tokenizer->added, error)) {
        return FAIL_WITHIN(error, "decoder");
    }
    return settings_read_steps(json_member(root, "post_processor"), "processors",
                               read_post_processor, tokenizer, error) ||
           FAIL_WITHIN(error, "post_processor");
}

static int32_t find_token(const Tokenizer *tokenizer, Text spelling) {
    if (spelling.size == 0) {
        return -1;
    }
    int32_t id = vocabulary_find(&tokenizer->model.vocabulary, spelling);
    return id >= 0 ? id : vocabulary_find(&tokenizer->added.beyond_model, spelling);
}

Tokenizer *tokenizer_load(const char *model_directory, Error *error) {
    Tokenizer *tokenizer = NEW(Tokenizer);
    TokenizerFile file = {0};
    AutoSettings settings = {0};
    bool ok = tokenizer_file_read(&file, model_directory, error) &&
              auto_tokenizer_apply(model_directory, file.root, &settings, error) &&
              (read_parts(tokenizer, &file, error) || FAIL_WITHIN(error, "%s", file.path));
    tokenizer->added.raw.skips_special = tokenizer->added.normalized.skips_special =
        settings.splits_special;
    tokenizer->end_token = ok ? find_token(tokenizer, json_text(settings.end_token)) : -1;
    json_decref(settings.end_token);
    tokenizer_file_free(&file);
    if (!ok) {
        tokenizer_free(tokenizer);
        return NULL;
    }
    return tokenizer;
}

void tokenizer_free(Tokenizer *tokenizer) {
    if (tokenizer) {
        added_tokens_free(&tokenizer->added);
        text_steps_free(&tokenizer->steps);
        bpe_free(&tokenizer->model);
        free(tokenizer->prefix.items);
        free(tokenizer->suffix.items);
        token_decoder_free(&tokenizer->decoder);
        free(tokenizer);
    }
}

int32_t tokenizer_size(const Tokenizer *tokenizer) {
    return tokenizer->decoder.size;
}

int32_t tokenizer_end_token(const Tokenizer *tokenizer) {
    return tokenizer->end_token;
}

uint64_t tokenizer_vocabulary_hash_below(const Tokenizer *tokenizer, int32_t id_end) {
    return vocabulary_hash(&tokenizer->model.vocabulary, id_end) +
           vocabulary_hash(&tokenizer->added.beyond_model, id_end);
}

uint64_t tokenizer_vocabulary_hash(const Tokenizer *tokenizer) {
    return tokenizer_vocabulary_hash_below(tokenizer, INT32_MAX);
}

bool tokenizer_is_special(const Tokenizer *tokenizer, int32_t id) {
    const DecodedToken *token = token_decoder_find(&tokenizer->decoder, id);
    return token && token->special;
}

Text tokenizer_token_bytes(const Tokenizer *tokenizer, int32_t id) {
    const DecodedToken *token = token_decoder_find(&tokenizer->decoder, id);
    return token ? (Text){tokenizer->decoder.bytes.data + token->start, token->size} : text_of("");
}

void tokenizer_decode(const Tokenizer *tokenizer, const int32_t *ids, size_t count, unsigned flags,
                      Buffer *text) {
    token_decoder_run(&tokenizer->decoder, ids, count, flags, text);
}
