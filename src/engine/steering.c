#include "steering.h"

#include <math.h>
#include <string.h>

#include "llmbatch/base/error.h"
#include "thinking.h"

struct SteeringState {
    const Steering *rules;
    bool is_penalised;
    int32_t answer_tokens;
    ARRAY(LogitEdit) edits; /* ascending by id */
    Thinking thinking;
};

/* The index of the first edit whose id is not below `id`. */
static size_t place_of(const LogitEdit *edits, size_t count, int32_t id) {
    size_t low = 0;
    while (low < count) {
        size_t middle = (low + count) / 2;
        if (edits[middle].id < id) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

/* Adds one that changes nothing, if there is none. */
static LogitEdit *edit_for(SteeringState *state, int32_t id) {
    size_t count = state->edits.count;
    size_t at = place_of(state->edits.items, count, id);
    if (at == count || state->edits.items[at].id != id) {
        ARRAY_RESERVE(&state->edits, count + 1);
        LogitEdit *edit = &state->edits.items[at];
        memmove(edit + 1, edit, (count - at) * sizeof *edit);
        *edit = (LogitEdit){.id = id, .count = NOT_IN_ROW};
        state->edits.count++;
    }
    return &state->edits.items[at];
}

SteeringState *steering_state_create(const Sequence *sequence) {
    const Steering *rules = sequence->steering;
    if (!rules) {
        return NULL;
    }
    SteeringState *state = NEW(SteeringState);
    Penalties penalties = rules->penalties;
    state->rules = rules;
    state->is_penalised =
        penalties.repetition != 1 || penalties.frequency != 0 || penalties.presence != 0;
    for (size_t i = 0; i < rules->biases.count; i++) {
        edit_for(state, rules->biases.items[i].id)->bias = rules->biases.items[i].bias;
    }
    for (size_t i = 0; rules->min_tokens > 0 && i < rules->banned.count; i++) {
        (void)edit_for(state, rules->banned.items[i]);
    }
    for (int32_t i = 0; penalties.repetition != 1 && i < sequence->token_count; i++) {
        edit_for(state, sequence->tokens[i])->count = 0;
    }
    if (rules->think_marks) {
        state->thinking = thinking_begin(rules->think_marks, rules->thinking_budget,
                                         sequence->tokens, sequence->token_count);
    }
    return state;
}

void steering_state_free(SteeringState *state) {
    if (state) {
        free(state->edits.items);
        free(state);
    }
}

bool steering_note_token(SteeringState *state, int32_t token) {
    state->answer_tokens++;
    if (state->is_penalised) {
        LogitEdit *edit = edit_for(state, token);
        edit->count = MAX(edit->count, 0) + 1;
    }
    if (!state->rules->think_marks) {
        return false;
    }
    int32_t forced = thinking_forced_token(&state->thinking);
    REQUIRE(forced == NO_TOKEN || forced == token);
    state->thinking = thinking_after(state->thinking, token);
    return forced != NO_TOKEN;
}

int32_t steering_edit_count(const SteeringState *state) {
    return (int32_t)state->edits.count;
}

/* Where the last token is unknown, one value of it at most can change what is forced next. */
static void settle_forcing(const Thinking *thinking, bool knows_last, TargetSteering *steering) {
    if (knows_last) {
        steering->forced = thinking_forced_token(thinking);
        return;
    }
    Thinking usual = thinking_after(*thinking, NO_TOKEN);
    int32_t decisive = thinking_decisive_token(thinking);
    Thinking other = thinking_after(*thinking, decisive);
    steering->forced = thinking_forced_token(&usual);
    if (thinking_forced_token(&other) != steering->forced) {
        steering->trigger = decisive;
        steering->forced_by_trigger = thinking_forced_token(&other);
    }
}

int32_t steering_add_target(const SteeringState *state, int32_t earlier, Step *step) {
    const Steering *rules = state->rules;
    bool knows_last = state->answer_tokens == earlier;
    REQUIRE(knows_last || state->answer_tokens + 1 == earlier);
    bool bans = earlier < rules->min_tokens && rules->banned.count > 0;
    bool has_edits = bans || state->is_penalised || rules->biases.count > 0;
    TargetSteering steering = {.penalties = rules->penalties,
                               .first_edit = step->edit_count,
                               .edit_count = has_edits ? (int32_t)state->edits.count : 0,
                               .counts_last = state->is_penalised && !knows_last,
                               .forced = NO_TOKEN,
                               .forced_by_trigger = NO_TOKEN,
                               .trigger = NO_TOKEN};
    if (rules->think_marks) {
        settle_forcing(&state->thinking, knows_last, &steering);
    }
    if (!has_edits && steering.forced == NO_TOKEN && steering.trigger == NO_TOKEN) {
        return NO_STEERING;
    }
    LogitEdit *edits = step->edits + step->edit_count;
    if (steering.edit_count > 0) {
        memcpy(edits, state->edits.items, state->edits.count * sizeof *edits);
    }
    for (size_t i = 0; bans && i < rules->banned.count; i++) {
        edits[place_of(edits, state->edits.count, rules->banned.items[i])].bias = -INFINITY;
    }
    step->edit_count += steering.edit_count;
    step->steerings[step->steering_count++] = steering;
    return step->steering_count;
}
