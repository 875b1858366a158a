#include "steps.h"

static bool should_prepend(const TextStep *step, const TextPiece *piece) {
    if (step->prepend == PREPEND_ALWAYS) {
        return true;
    }
    return !text_starts_with(piece->text, buffer_text(&step->content)) &&
           (step->prepend == PREPEND_IF_ABSENT ||
            piece_source(piece, (ByteRange){0, 1}).start == 0);
}

static bool replace_matches(const TextStep *step, TextStepState *state, size_t allowance,
                            Error *error) {
    ByteRange match;
    pattern_search_start(&state->search, &step->pattern, state->rewrite.input.text);
    while (state->rewrite.output.size <= allowance &&
           pattern_search_next(&state->search, &match, error)) {
        rewrite_replace(&state->rewrite, match, buffer_text(&step->content));
    }
    return !state->search.failed;
}

bool text_step_rewrite(const TextStep *step, TextStepState *state, TextPiece *piece,
                       size_t *allowance, Error *error) {
    Rewrite *rewrite = &state->rewrite;
    rewrite_start(rewrite, piece);
    if (step->kind == TEXT_NORMAL_FORM) {
        normal_form_apply(step->form, rewrite);
    } else if (step->kind == TEXT_PREPEND && should_prepend(step, piece)) {
        rewrite_prepend(rewrite, buffer_text(&step->content));
    } else if (step->kind == TEXT_REPLACE && !replace_matches(step, state, *allowance, error)) {
        return false;
    }
    *piece = rewrite_finish(rewrite);
    if (rewrite->output.size > *allowance) {
        return FAIL(error, "the tokenizer's steps make the text many times longer");
    }
    *allowance -= rewrite->output.size;
    return true;
}

void text_step_state_free(TextStepState *state) {
    pattern_search_free(&state->search);
    rewrite_free(&state->rewrite);
}

void text_steps_free(TextSteps *steps) {
    for (size_t i = 0; i < steps->count; i++) {
        pattern_free(&steps->items[i].pattern);
        buffer_free(&steps->items[i].content);
    }
}
