#include "syntax.h"

static size_t find_slot(Run *run, const Scope *scope, Text name) {
    jinja_spend(run, 1 + scope->count);
    for (size_t slot = 0; slot < scope->count; slot++) {
        if (text_equal(scope->variables[slot].name, name)) {
            return slot;
        }
    }
    return NOT_FOUND;
}

size_t jinja_use_variable(Run *run, Scope *scope, Text name, Use use) {
    size_t slot = find_slot(run, scope, name);
    if (slot == NOT_FOUND) {
        scope->variables = jinja_grow(run, scope->variables, scope->count, sizeof(Variable));
        slot = scope->count++;
        scope->variables[slot] = (Variable){.name = name, .is_set_first = use == USE_SET};
    }
    scope->variables[slot].is_parameter |= use == USE_PARAMETER;
    return slot;
}

/* As in Jinja, a variable that is set first hides the input of its name from the scope's very
 * start, even from a loop or macro that runs before it is set. */
static void link_variable(Run *run, const Scope *scope, Variable *variable) {
    int distance = 1;
    Scope *outer = scope->outer;
    for (; outer->outer; outer = outer->outer, distance++) {
        variable->outer_slot = find_slot(run, outer, variable->name);
        if (variable->outer_slot != NOT_FOUND) {
            variable->outer_distance = distance;
            return;
        }
    }
    /* Within a macro, Jinja fills these with the arguments that it does not name. */
    bool takes_spares =
        jinja_text_is(variable->name, "varargs") || jinja_text_is(variable->name, "kwargs");
    if (!variable->is_set_first && takes_spares && scope->macro_line > 0) {
        run->line = scope->macro_line;
        jinja_unsupported(run, "variable", variable->name);
    }
    if (!variable->is_set_first) {
        variable->outer_slot = jinja_use_variable(run, outer, variable->name, USE_READ);
        variable->outer_distance = distance;
    }
}

void jinja_link_scopes(Run *run, Scope *inputs) {
    for (Scope *scope = inputs->next; scope; scope = scope->next) {
        for (size_t slot = 0; slot < scope->count; slot++) {
            if (!scope->variables[slot].is_parameter) {
                link_variable(run, scope, &scope->variables[slot]);
            }
        }
    }
}
