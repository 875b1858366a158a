#include "template.h"

#include "interpreter.h"

typedef struct {
    Run run;
    Text source;
    Template *template;
} Compilation;

typedef struct {
    Run run;
    const Template *template;
    const TemplateInput *input;
    TemplateTrace *trace;
} Rendering;

static void compile(void *context) {
    Compilation *compilation = context;
    if (compilation->source.size > TEMPLATE_MAX_SOURCE) {
        jinja_fail(&compilation->run, "the template is larger than %d KiB",
                   (int)(TEMPLATE_MAX_SOURCE / KIB));
    }
    jinja_parse(&compilation->run, compilation->source, compilation->template);
}

Template *template_compile(Text source, Error *error) {
    Buffer scratch = {0};
    Template *template = NEW(Template);
    Compilation compilation = {
        .run = {.limits = TEMPLATE_LIMITS,
                .max_depth = TEMPLATE_MAX_NESTING,
                .line = 1,
                .output = &scratch,
                .error = error},
        .source = source,
        .template = template,
    };
    bool compiled = jinja_attempt(&compilation.run, compile, &compilation);
    template->arena = compilation.run.arena;
    buffer_free(&scratch);
    if (!compiled) {
        template_free(template);
        return NULL;
    }
    return template;
}

void template_free(Template *template) {
    if (template) {
        jinja_free_arena(&template->arena);
        free(template);
    }
}

bool template_has_marks(const Template *template) {
    return template->has_marks;
}

static Value input_named(Run *run, const TemplateInput *input, Text name) {
    for (size_t i = 0; i < input->variable_count; i++) {
        if (jinja_text_is(name, input->variables[i].name)) {
            return jinja_from_json(run, input->variables[i].value);
        }
    }
    for (size_t i = 0; i < COUNT_OF(input->fallbacks); i++) {
        const json_t *value = json_object_getn(input->fallbacks[i], name.data, name.size);
        if (value) {
            return jinja_from_json(run, value);
        }
    }
    const Builtin *global = jinja_find_builtin(jinja_globals, name);
    return global ? jinja_function(run, global, jinja_string(name)) : jinja_undefined(name);
}

static void render(void *context) {
    Rendering *rendering = context;
    Run *run = &rendering->run;
    const Scope *inputs = rendering->template->inputs;
    Frame *frame = jinja_new_frame(run, inputs, NULL);
    for (size_t slot = 0; slot < inputs->count; slot++) {
        frame->slots[slot] = input_named(run, rendering->input, inputs->variables[slot].name);
    }
    Interpreter interpreter = {.run = run, .trace = rendering->trace};
    jinja_execute_block(&interpreter, frame, rendering->template->root);
}

bool template_render(const Template *template, const TemplateInput *input, Buffer *output,
                     TemplateTrace *trace, Error *error) {
    buffer_truncate(output, 0);
    buffer_extend(output, 0);
    if (trace) {
        trace->passages.count = trace->marks.count = 0;
        trace->stray_mark_line = 0;
    }
    Rendering rendering = {
        .run = {.limits = input->limits,
                .max_depth = TEMPLATE_MAX_DEPTH,
                .line = 1,
                .output = output,
                .now = input->now,
                .error = error},
        .template = template,
        .input = input,
        .trace = trace,
    };
    bool rendered = jinja_attempt(&rendering.run, render, &rendering);
    jinja_free_arena(&rendering.run.arena);
    return rendered;
}
