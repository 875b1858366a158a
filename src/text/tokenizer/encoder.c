/* Takes text through the steps depth first: each piece becomes tokens before the next is cut. */
#include "characters.h"
#include "parts.h"

struct Encoder {
    const Tokenizer *tokenizer;
    TextStepState states[TEXT_STEP_LIMIT];
    BpeState bpe;
    /* Of the call under way: */
    TokenList *ids;
    ByteRangeList *sources;
    size_t allowance;
    Error *error;
};

Encoder *encoder_create(const Tokenizer *tokenizer) {
    Encoder *encoder = NEW(Encoder);
    encoder->tokenizer = tokenizer;
    return encoder;
}

void encoder_free(Encoder *encoder) {
    if (encoder) {
        for (size_t i = 0; i < TEXT_STEP_LIMIT; i++) {
            text_step_state_free(&encoder->states[i]);
        }
        bpe_state_free(&encoder->bpe);
        free(encoder);
    }
}

static void emit(Encoder *encoder, int32_t id, const TextPiece *piece, ByteRange range) {
    ARRAY_PUSH(encoder->ids, id);
    if (encoder->sources) {
        ARRAY_PUSH(encoder->sources, piece_source(piece, range));
    }
}

static void run_model(Encoder *encoder, const TextPiece *piece) {
    const BpeModel *model = &encoder->tokenizer->model;
    for (size_t start = 0; start < piece->text.size;) {
        Text word = {piece->text.data + start, piece->text.size - start};
        word.size = bpe_first_word(model, word);
        bpe_encode(model, &encoder->bpe, word);
        ByteRange range = {start, start};
        for (size_t i = 0; i < encoder->bpe.tokens.count; i++) {
            BpeToken token = encoder->bpe.tokens.items[i];
            range = (ByteRange){range.end, range.end + token.size};
            emit(encoder, token.id, piece, range);
        }
        start += word.size;
    }
}

/* Applies the steps from `*index` up to `end` or the first that splits, and moves `*index` on. */
static bool run_rewrites(Encoder *encoder, size_t *index, size_t end, TextPiece *piece) {
    const TextStep *steps = encoder->tokenizer->steps.items;
    for (; *index < end && steps[*index].kind != TEXT_SPLIT; ++*index) {
        if (piece->text.size > 0 &&
            !text_step_rewrite(&steps[*index], &encoder->states[*index], piece, &encoder->allowance,
                               encoder->error)) {
            return false;
        }
    }
    return true;
}

static bool run_split(Encoder *encoder, size_t index, const TextPiece *piece);

static bool run_pre_tokenizers(Encoder *encoder, size_t index, TextPiece piece) {
    size_t count = encoder->tokenizer->steps.count;
    if (!run_rewrites(encoder, &index, count, &piece)) {
        return false;
    }
    if (index < count && piece.text.size > 0) {
        return run_split(encoder, index, &piece);
    }
    run_model(encoder, &piece);
    return true;
}

/* A split sees its piece as matches and the gaps between, and gathers these into new pieces. */
typedef struct {
    size_t index;
    const TextPiece *piece;
    ByteRange gathered;
    bool after_match;
} Splitting;

static bool joins_gathered(SplitBehavior behavior, bool after_match, bool is_match) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS:
        return is_match && !after_match;
    case SPLIT_MERGED_WITH_NEXT:
        return !is_match && after_match;
    case SPLIT_CONTIGUOUS:
        return is_match == after_match;
    default:
        return false;
    }
}

static bool pass_on_gathered(Encoder *encoder, const Splitting *splitting) {
    return run_pre_tokenizers(encoder, splitting->index + 1,
                              piece_part(splitting->piece, splitting->gathered));
}

/* Takes the bytes from the end of those gathered up to `end`. */
static bool gather(Encoder *encoder, Splitting *splitting, size_t end, bool is_match) {
    const TextStep *step = &encoder->tokenizer->steps.items[splitting->index];
    is_match = is_match != step->invert;
    if (!joins_gathered(step->behavior, splitting->after_match, is_match)) {
        if (!pass_on_gathered(encoder, splitting)) {
            return false;
        }
        bool removed = is_match && step->behavior == SPLIT_REMOVED;
        splitting->gathered.start = removed ? end : splitting->gathered.end;
    }
    splitting->gathered.end = end;
    splitting->after_match = is_match;
    return true;
}

static bool run_split(Encoder *encoder, size_t index, const TextPiece *piece) {
    PatternSearch *search = &encoder->states[index].search;
    pattern_search_start(search, &encoder->tokenizer->steps.items[index].pattern, piece->text);
    Splitting splitting = {.index = index, .piece = piece};
    ByteRange match;
    while (pattern_search_next(search, &match, encoder->error)) {
        bool has_gap = splitting.gathered.end < match.start;
        if ((has_gap && !gather(encoder, &splitting, match.start, false)) ||
            !gather(encoder, &splitting, match.end, true)) {
            return false;
        }
    }
    bool has_gap = splitting.gathered.end < piece->text.size;
    return !search->failed && (!has_gap || gather(encoder, &splitting, piece->text.size, false)) &&
           pass_on_gathered(encoder, &splitting);
}

/* Emits the added tokens in a piece, and gives what lies between them to `run_between`. */
static bool run_added_tokens(Encoder *encoder, const AddedTokenIndex *index, TextPiece piece,
                             bool (*run_between)(Encoder *encoder, TextPiece piece)) {
    AddedTokenSearch search = {.index = index, .text = piece.text};
    for (;;) {
        ByteRange between = {search.taken, piece.text.size};
        ByteRange range;
        const AddedToken *token = added_tokens_next(&search, &range);
        between.end = token ? range.start : between.end;
        if (between.start < between.end && !run_between(encoder, piece_part(&piece, between))) {
            return false;
        }
        if (!token) {
            return true;
        }
        emit(encoder, token->id, &piece, range);
    }
}

static bool run_normalized(Encoder *encoder, TextPiece piece) {
    return run_pre_tokenizers(encoder, encoder->tokenizer->steps.normalizer_count, piece);
}

static bool run_normalizers(Encoder *encoder, TextPiece piece) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    size_t index = 0;
    return run_rewrites(encoder, &index, tokenizer->steps.normalizer_count, &piece) &&
           run_added_tokens(encoder, &tokenizer->added.normalized, piece, run_normalized);
}

static void emit_own(Encoder *encoder, const TokenList *tokens, size_t at) {
    for (size_t i = 0; i < tokens->count; i++) {
        ARRAY_PUSH(encoder->ids, tokens->items[i]);
        if (encoder->sources) {
            ARRAY_PUSH(encoder->sources, (ByteRange){at, at});
        }
    }
}

/* Takes the `count` tokens of the prefix away again if the text itself began with them. */
static void drop_second_prefix(TokenList *ids, ByteRangeList *sources, size_t count) {
    if (count == 0 || ids->count < 2 * count ||
        memcmp(ids->items, ids->items + count, count * sizeof(int32_t)) != 0) {
        return;
    }
    ids->count -= count;
    memmove(ids->items, ids->items + count, ids->count * sizeof(int32_t));
    if (sources) {
        sources->count -= count;
        memmove(sources->items, sources->items + count, sources->count * sizeof(ByteRange));
    }
}

bool encoder_encode(Encoder *encoder, Text text, bool add_special, TokenList *ids,
                    ByteRangeList *sources, Error *error) {
    const Tokenizer *tokenizer = encoder->tokenizer;
    if (text.size > (size_t)GIB) {
        return FAIL(error, "the text is longer than 1 GiB");
    }
    if (characters_valid_size(text) < text.size) {
        return FAIL(error, "the text is not UTF-8 at byte %zu", characters_valid_size(text) + 1);
    }
    encoder->ids = ids;
    encoder->sources = sources;
    encoder->allowance = text_steps_allowance(text);
    encoder->error = error;
    ids->count = 0;
    if (sources) {
        sources->count = 0;
    }
    if (add_special) {
        emit_own(encoder, &tokenizer->prefix, 0);
    }
    if (!run_added_tokens(encoder, &tokenizer->added.raw, (TextPiece){.text = text},
                          run_normalizers)) {
        return false;
    }
    if (add_special) {
        drop_second_prefix(ids, sources, tokenizer->prefix.count);
        emit_own(encoder, &tokenizer->suffix, text.size);
    }
    return true;
}
