#include "settings.h"
#include "steps.h"
#include "word_patterns.h"

enum { MOST_STEPS_FROM_ONE = 3 }; /* Metaspace replaces, prepends and splits */

static TextStep *add_step(TextSteps *steps, TextStepKind kind, Text content) {
    TextStep *step = &steps->items[steps->count++];
    step->kind = kind;
    buffer_append_text(&step->content, content);
    return step;
}

static TextStep *add_split(TextSteps *steps, SplitBehavior behavior) {
    TextStep *step = add_step(steps, TEXT_SPLIT, text_of(""));
    step->behavior = behavior;
    return step;
}

static bool check_room(const TextSteps *steps, Error *error) {
    return steps->count + MOST_STEPS_FROM_ONE <= TEXT_STEP_LIMIT ||
           FAIL(error, "the tokenizer has too many steps");
}

static bool read_pattern(Pattern *pattern, const json_t *step, Error *error) {
    const json_t *choice = json_object_get(step, "pattern");
    const json_t *regex = json_object_get(choice, "Regex");
    Text literal = json_text(json_object_get(choice, "String"));
    if (json_is_string(regex)) {
        return pattern_set_regex(pattern, json_text(regex), error);
    }
    if (literal.size == 0) {
        return FAIL(error, "\"pattern\" must hold a Regex, or a String that is not empty");
    }
    pattern_set_literal(pattern, literal);
    return true;
}

static bool read_normalizer(void *target, const json_t *step, Error *error) {
    static const struct {
        const char *type;
        NormalForm form;
    } forms[] = {{"NFC", {.composed = true}},
                 {"NFD", {.composed = false}},
                 {"NFKC", {.composed = true, .compatible = true}},
                 {"NFKD", {.compatible = true}}};
    TextSteps *steps = target;
    Text content = text_of("");
    if (!check_room(steps, error)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        if (setting_has_type(step, forms[i].type)) {
            add_step(steps, TEXT_NORMAL_FORM, content)->form = forms[i].form;
            return settings_known(step, "", error);
        }
    }
    if (setting_has_type(step, "Prepend")) {
        bool ok = settings_known(step, "prepend", error) &&
                  setting_text(step, "prepend", &content, error);
        add_step(steps, TEXT_PREPEND, content)->prepend = PREPEND_ALWAYS;
        return ok;
    }
    if (setting_has_type(step, "Replace")) {
        return settings_known(step, "pattern content", error) &&
               setting_text(step, "content", &content, error) &&
               read_pattern(&add_step(steps, TEXT_REPLACE, content)->pattern, step, error);
    }
    return FAIL(error, "this step is not supported");
}

static bool read_split(TextSteps *steps, const json_t *step, Error *error) {
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_MERGED_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_MERGED_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *behavior = setting_name(step, "behavior");
    for (size_t i = 0; i < COUNT_OF(behaviors); i++) {
        if (strcmp(behavior, behaviors[i]) == 0) {
            TextStep *split = add_split(steps, (SplitBehavior)i);
            return settings_known(step, "pattern behavior invert", error) &&
                   setting_flag(step, "invert", &split->invert, error) &&
                   read_pattern(&split->pattern, step, error);
        }
    }
    return FAIL(error, "the behavior \"%s\" is not supported", behavior);
}

static bool read_digits(TextSteps *steps, const json_t *step, Error *error) {
    bool individual = false;
    bool ok = settings_known(step, "individual_digits", error) &&
              setting_flag(step, "individual_digits", &individual, error);
    add_split(steps, individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS)->pattern.kind = PATTERN_DIGIT;
    return ok;
}

static bool read_byte_level(TextSteps *steps, const json_t *step, Error *error) {
    bool prepends = true;
    bool splits = true;
    if (!settings_known(step, "add_prefix_space trim_offsets use_regex", error) ||
        !setting_flag(step, "add_prefix_space", &prepends, error) ||
        !setting_flag(step, "use_regex", &splits, error)) {
        return false;
    }
    steps->byte_level = true;
    if (prepends) {
        add_step(steps, TEXT_PREPEND, text_of(" "))->prepend = PREPEND_IF_ABSENT;
    }
    return !splits || pattern_set_regex(&add_split(steps, SPLIT_ISOLATED)->pattern,
                                        text_of(WORDS_OF_GPT2), error);
}

bool metaspace_read(const json_t *step, Text *mark, bool *prepends, PrependRule *rule,
                    Error *error) {
    bool old_flag = true;
    if (!settings_known(step, "replacement prepend_scheme split add_prefix_space str_rep", error) ||
        !setting_character(step, "replacement", mark, error) ||
        !setting_flag(step, "add_prefix_space", &old_flag, error)) {
        return false;
    }
    const char *scheme =
        json_member(step, "prepend_scheme") ? setting_name(step, "prepend_scheme") : "always";
    *prepends = strcmp(scheme, "never") != 0;
    *rule = strcmp(scheme, "first") == 0 ? PREPEND_IF_ABSENT_AT_START : PREPEND_IF_ABSENT;
    if (*prepends && *rule == PREPEND_IF_ABSENT && strcmp(scheme, "always") != 0) {
        return FAIL(error, "the prepend_scheme \"%s\" is not supported", scheme);
    }
    return old_flag || !*prepends ||
           FAIL(error, "\"add_prefix_space\" is false, but the prepend_scheme is \"%s\"", scheme);
}

static bool read_metaspace(TextSteps *steps, const json_t *step, Error *error) {
    Text mark;
    bool prepends = true;
    bool splits = true;
    PrependRule rule = PREPEND_IF_ABSENT;
    if (!metaspace_read(step, &mark, &prepends, &rule, error) ||
        !setting_flag(step, "split", &splits, error)) {
        return false;
    }
    pattern_set_literal(&add_step(steps, TEXT_REPLACE, mark)->pattern, text_of(" "));
    if (prepends) {
        add_step(steps, TEXT_PREPEND, mark)->prepend = rule;
    }
    if (splits) {
        pattern_set_literal(&add_split(steps, SPLIT_MERGED_WITH_NEXT)->pattern, mark);
    }
    return true;
}

static bool read_pre_tokenizer(void *target, const json_t *step, Error *error) {
    static const struct {
        const char *type;
        bool (*read)(TextSteps *steps, const json_t *step, Error *error);
    } readers[] = {{"Split", read_split},
                   {"Digits", read_digits},
                   {"ByteLevel", read_byte_level},
                   {"Metaspace", read_metaspace}};
    TextSteps *steps = target;
    if (steps->byte_level) {
        return FAIL(error, "a step after ByteLevel is not supported");
    }
    for (size_t i = 0; i < COUNT_OF(readers); i++) {
        if (setting_has_type(step, readers[i].type)) {
            return check_room(steps, error) && readers[i].read(steps, step, error);
        }
    }
    return FAIL(error, "this step is not supported");
}

bool text_steps_read(TextSteps *steps, const json_t *root, Error *error) {
    if (!settings_read_steps(json_member(root, "normalizer"), "normalizers", read_normalizer, steps,
                             error)) {
        return FAIL_WITHIN(error, "normalizer");
    }
    steps->normalizer_count = steps->count;
    return settings_read_steps(json_member(root, "pre_tokenizer"), "pretokenizers",
                               read_pre_tokenizer, steps, error) ||
           FAIL_WITHIN(error, "pre_tokenizer");
}
