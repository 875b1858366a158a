/* The tags, and the scopes that they open. */
#include "parser.h"

static Node *parse_body(Parser *parser);

/* Gives `node` a scope, and returns the surroundings to go back to. */
static Surroundings open_scope(Parser *parser, Node *node, bool in_loop) {
    Surroundings before = parser->around;
    node->scope = JINJA_NEW(parser->run, Scope);
    node->scope->outer = before.scope;
    node->scope->macro_line = node->kind == NODE_MACRO ? node->line : before.scope->macro_line;
    parser->last_scope->next = node->scope;
    parser->last_scope = node->scope;
    parser->around = (Surroundings){.scope = node->scope, .in_loop = in_loop};
    return before;
}

/* From the end of the opening tag through the name in the closing one. */
static void parse_body_through(Parser *parser, Node *node, const char *closing) {
    node->body = parse_body(parser);
    jinja_expect(parser, closing);
}

static Node *parse_scoped_body(Parser *parser, NodeKind kind, const char *closing) {
    Node *node = jinja_new_node(parser, kind, NULL);
    Surroundings before = open_scope(parser, node, kind == NODE_BLOCK && parser->around.in_loop);
    parse_body_through(parser, node, closing);
    parser->around = before;
    return node;
}

static Node *parse_variable(Parser *parser) {
    static const char *const constants[] = {"true", "True", "false", "False", "none", "None"};
    for (size_t i = 0; i < COUNT_OF(constants); i++) {
        if (jinja_token_is(parser->token, constants[i])) {
            jinja_fail_expecting(parser, "a variable");
        }
    }
    Node *node = jinja_new_node(parser, NODE_VARIABLE, NULL);
    node->name = jinja_expect_name(parser);
    return node;
}

/* What can be assigned to: a variable, a namespace's attribute, or a tuple of such. */
static Node *parse_target(Parser *parser) {
    jinja_descend(parser->run);
    Node *tuple = jinja_new_node(parser, NODE_TUPLE, NULL);
    Node **end = &tuple->items;
    bool has_comma = false;
    do {
        bool is_bracketed = jinja_accept(parser, "(");
        Node *item = is_bracketed ? parse_target(parser) : parse_variable(parser);
        if (is_bracketed) {
            jinja_expect(parser, ")");
        } else if (jinja_accept(parser, ".")) {
            item = jinja_new_node(parser, NODE_ATTRIBUTE, item);
            item->name = jinja_expect_name(parser);
        }
        end = jinja_link(end, item);
        has_comma |= jinja_token_is(parser->token, ",");
    } while (jinja_accept(parser, ",") && !jinja_token_is(parser->token, ")"));
    jinja_ascend(parser->run);
    return has_comma ? tuple : tuple->items;
}

/* Apart from parsing, because a target is set only after its value is read. */
static void declare(Parser *parser, Node *target, Use use) {
    if (target->kind == NODE_VARIABLE) {
        if (use == USE_SET && parser->around.in_branch) {
            use = USE_SET_MAYBE;
        }
        target->slot = jinja_use_variable(parser->run, parser->around.scope, target->name, use);
    } else if (target->kind == NODE_ATTRIBUTE) {
        if (use != USE_SET) {
            jinja_fail(parser->run, "only 'set' can assign to an attribute");
        }
        declare(parser, target->subject, USE_READ);
    }
    for (Node *item = target->items; item; item = item->next) {
        declare(parser, item, use);
    }
}

static Node *parse_if(Parser *parser) {
    Node *node = jinja_new_node(parser, NODE_IF, NULL);
    Node **end = &node->items;
    bool was_in_branch = parser->around.in_branch;
    parser->around.in_branch = true;
    bool is_else = false;
    do {
        Node *branch = jinja_new_node(parser, NODE_IF, NULL);
        branch->condition = is_else ? NULL : jinja_parse_tuple(parser, false);
        branch->body = parse_body(parser);
        end = jinja_link(end, branch);
    } while (!is_else &&
             (jinja_accept(parser, "elif") || (is_else = jinja_accept(parser, "else"))));
    jinja_expect(parser, "endif");
    parser->around.in_branch = was_in_branch;
    return node;
}

/* The condition has a scope of its own, with its own copy of the loop's target. */
static Node *parse_loop_condition(Parser *parser, const Token *target) {
    Node *node = jinja_new_node(parser, NODE_BLOCK, NULL);
    Surroundings before = open_scope(parser, node, false);
    const Token *condition = parser->token;
    parser->token = target;
    node->target = parse_target(parser);
    declare(parser, node->target, USE_PARAMETER);
    parser->token = condition;
    node->condition = jinja_parse_expression(parser);
    parser->around = before;
    return node;
}

static Node *parse_for(Parser *parser) {
    Node *node = jinja_new_node(parser, NODE_FOR, NULL);
    const Token *target = parser->token;
    node->target = parse_target(parser);
    jinja_expect(parser, "in");
    node->subject = jinja_parse_tuple(parser, false);
    if (jinja_accept(parser, "if")) {
        node->operand = parse_loop_condition(parser, target);
    }
    if (jinja_accept(parser, "recursive")) {
        jinja_fail(parser->run, "recursive loops are not supported");
    }
    Surroundings before = open_scope(parser, node, true);
    declare(parser, node->target, USE_PARAMETER);
    node->slot = jinja_use_variable(parser->run, node->scope, text_of("loop"), USE_PARAMETER);
    node->body = parse_body(parser);
    parser->around = before;
    if (jinja_accept(parser, "else")) {
        node->otherwise = parse_scoped_body(parser, NODE_BLOCK, "endfor");
    } else {
        jinja_expect(parser, "endfor");
    }
    return node;
}

/* Filters, then the body whose text they get. */
static Node *parse_capture(Parser *parser, bool starts_with_filter, const char *closing) {
    Node *capture = jinja_new_node(parser, NODE_CAPTURE, NULL);
    Node *node = starts_with_filter ? jinja_parse_filter(parser, capture) : capture;
    while (jinja_accept(parser, "|")) {
        node = jinja_parse_filter(parser, node);
    }
    *capture = *parse_scoped_body(parser, NODE_CAPTURE, closing);
    return node;
}

static Node *parse_set(Parser *parser) {
    Node *node = jinja_new_node(parser, NODE_SET, NULL);
    node->target = parse_target(parser);
    node->subject = jinja_accept(parser, "=") ? jinja_parse_tuple(parser, true)
                                              : parse_capture(parser, false, "endset");
    declare(parser, node->target, USE_SET);
    return node;
}

static Node *parse_filter_block(Parser *parser) {
    return jinja_new_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"));
}

static Node *parse_with(Parser *parser) {
    Node *node = jinja_new_node(parser, NODE_BLOCK, NULL);
    for (Node **end = &node->items; !jinja_token_is(parser->token, "%}");) {
        if (node->items) {
            jinja_expect(parser, ",");
        }
        Node *assignment = jinja_new_node(parser, NODE_SET, NULL);
        assignment->target = parse_target(parser);
        jinja_expect(parser, "=");
        assignment->subject = jinja_parse_expression(parser);
        end = jinja_link(end, assignment);
    }
    Surroundings before = open_scope(parser, node, parser->around.in_loop);
    for (Node *assignment = node->items; assignment; assignment = assignment->next) {
        declare(parser, assignment->target, USE_PARAMETER);
    }
    parse_body_through(parser, node, "endwith");
    parser->around = before;
    return node;
}

static Node *parse_macro(Parser *parser) {
    Node *node = jinja_new_node(parser, NODE_SET, jinja_new_node(parser, NODE_MACRO, NULL));
    Node *macro = node->subject;
    node->target = parse_variable(parser);
    macro->name = node->target->name;
    declare(parser, node->target, USE_SET);
    Surroundings before = open_scope(parser, macro, false);
    jinja_expect(parser, "(");
    bool after_default = false;
    for (Node **end = &macro->items; jinja_has_next_item(parser, !macro->items, ")");) {
        Node *parameter = parse_variable(parser);
        declare(parser, parameter, USE_PARAMETER);
        if (after_default || jinja_token_is(parser->token, "=")) {
            jinja_expect(parser, "=");
            parameter->operand = jinja_parse_expression(parser);
            after_default = true;
        }
        end = jinja_link(end, parameter);
    }
    parse_body_through(parser, macro, "endmacro");
    parser->around = before;
    return node;
}

static Node *parse_generation(Parser *parser) {
    parser->template->has_marks = true;
    return parse_scoped_body(parser, NODE_GENERATION, "endgeneration");
}

static Node *parse_jump(Parser *parser) {
    bool is_break = jinja_token_is(parser->token - 1, "break");
    if (!parser->around.in_loop) {
        jinja_fail(parser->run, "'%s' must stand directly in a loop",
                   is_break ? "break" : "continue");
    }
    return jinja_new_node(parser, is_break ? NODE_BREAK : NODE_CONTINUE, NULL);
}

/* From the tag's name up to the end of its last tag. */
static Node *parse_tag(Parser *parser) {
    static const struct {
        const char *name;
        Node *(*parse)(Parser *parser);
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"break", parse_jump},
        {"continue", parse_jump},
        {"with", parse_with},
        {"filter", parse_filter_block},
        {"generation", parse_generation},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (jinja_accept(parser, tags[i].name)) {
            return tags[i].parse(parser);
        }
    }
    jinja_unsupported(parser->run, "tag", jinja_expect_name(parser));
}

static bool ends_body(const Token *name) {
    return jinja_token_is(name, "else") || jinja_token_is(name, "elif") ||
           (name->kind == TOKEN_NAME && text_starts_with(name->text, text_of("end")));
}

/* Stops at the template's end, or at the name of a tag that ends a body. */
static Node *parse_statements(Parser *parser) {
    jinja_descend(parser->run);
    Node *statements = NULL;
    for (Node **end = &statements; parser->token->kind != TOKEN_END;) {
        if (parser->token->kind == TOKEN_TEXT) {
            parser->run->line = parser->token->line;
            Node *text = jinja_new_node(parser, NODE_CONSTANT, NULL);
            text->constant = parser->token++->constant;
            end = jinja_link(end, text);
        } else if (jinja_accept(parser, "{{")) {
            Node *print = jinja_new_node(parser, NODE_PRINT, jinja_parse_tuple(parser, true));
            end = jinja_link(end, print);
            jinja_expect(parser, "}}");
        } else {
            jinja_expect(parser, "{%");
            if (ends_body(parser->token)) {
                break;
            }
            end = jinja_link(end, parse_tag(parser));
            jinja_expect(parser, "%}");
        }
    }
    jinja_ascend(parser->run);
    return statements;
}

static Node *parse_body(Parser *parser) {
    jinja_accept(parser, ":");
    jinja_expect(parser, "%}");
    return parse_statements(parser);
}

void jinja_parse(Run *run, Text source, Template *template) {
    template->inputs = JINJA_NEW(run, Scope);
    Parser parser = {
        .run = run,
        .token = jinja_tokenize(run, source),
        .template = template,
        .last_scope = template->inputs,
        .around.scope = template->inputs,
    };
    run->line = 1;
    template->root = jinja_new_node(&parser, NODE_BLOCK, NULL);
    open_scope(&parser, template->root, false);
    template->root->body = parse_statements(&parser);
    if (parser.token->kind != TOKEN_END) {
        Text name = jinja_expect_name(&parser);
        jinja_fail(run, "'%s' closes nothing", jinja_shown(run, name));
    }
    jinja_link_scopes(run, template->inputs);
}
