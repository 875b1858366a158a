/* Expressions, by recursive descent with Jinja's precedence. */
#include "parser.h"

typedef enum { LEVEL_COMPARE, LEVEL_SUM, LEVEL_JOIN, LEVEL_PRODUCT, LEVEL_POWER } Level;

static const struct {
    const char *symbol;
    Level level;
    Operator operation;
} operators[] = {
    {"==", LEVEL_COMPARE, OPERATOR_EQUAL},   {"!=", LEVEL_COMPARE, OPERATOR_NOT_EQUAL},
    {"<", LEVEL_COMPARE, OPERATOR_LESS},     {"<=", LEVEL_COMPARE, OPERATOR_LESS_OR_EQUAL},
    {">", LEVEL_COMPARE, OPERATOR_GREATER},  {">=", LEVEL_COMPARE, OPERATOR_GREATER_OR_EQUAL},
    {"in", LEVEL_COMPARE, OPERATOR_IN},      {"+", LEVEL_SUM, OPERATOR_ADD},
    {"-", LEVEL_SUM, OPERATOR_SUBTRACT},     {"~", LEVEL_JOIN, OPERATOR_JOIN},
    {"*", LEVEL_PRODUCT, OPERATOR_MULTIPLY}, {"/", LEVEL_PRODUCT, OPERATOR_DIVIDE},
    {"%", LEVEL_PRODUCT, OPERATOR_MODULO},   {"//", LEVEL_PRODUCT, OPERATOR_FLOOR_DIVIDE},
    {"**", LEVEL_POWER, OPERATOR_POWER},
};

static const Token *advance(Parser *parser) {
    parser->run->line = parser->token->line;
    return parser->token++;
}

bool jinja_accept(Parser *parser, const char *word) {
    bool found = jinja_token_is(parser->token, word);
    if (found) {
        advance(parser);
    }
    return found;
}

void jinja_fail_expecting(Parser *parser, const char *wanted) {
    Run *run = parser->run;
    run->line = parser->token->line;
    if (parser->token->kind == TOKEN_END) {
        jinja_fail(run, "expected %s before the template's end", wanted);
    }
    jinja_fail(run, "expected %s, not '%s'", wanted, jinja_shown(run, parser->token->text));
}

void jinja_expect(Parser *parser, const char *word) {
    if (!jinja_accept(parser, word)) {
        jinja_write_format(parser->run, "'%s'", word);
        jinja_fail_expecting(parser, jinja_shown(parser->run, jinja_take(parser->run, 0)));
    }
}

Text jinja_expect_name(Parser *parser) {
    if (parser->token->kind != TOKEN_NAME) {
        jinja_fail_expecting(parser, "a name");
    }
    return advance(parser)->text;
}

bool jinja_has_next_item(Parser *parser, bool is_first, const char *closing) {
    if (!is_first && !jinja_accept(parser, ",")) {
        jinja_expect(parser, closing);
        return false;
    }
    return !jinja_accept(parser, closing);
}

Node *jinja_new_node(Parser *parser, NodeKind kind, Node *subject) {
    Node *node = JINJA_NEW(parser->run, Node);
    node->kind = kind;
    node->line = parser->run->line;
    node->subject = subject;
    return node;
}

static Node *new_constant(Parser *parser, Value constant) {
    Node *node = jinja_new_node(parser, NODE_CONSTANT, NULL);
    node->constant = constant;
    return node;
}

static Node *parse_name(Parser *parser) {
    if (jinja_accept(parser, "true") || jinja_accept(parser, "True")) {
        return new_constant(parser, jinja_boolean(true));
    }
    if (jinja_accept(parser, "false") || jinja_accept(parser, "False")) {
        return new_constant(parser, jinja_boolean(false));
    }
    if (jinja_accept(parser, "none") || jinja_accept(parser, "None")) {
        return new_constant(parser, jinja_none());
    }
    Text name = jinja_expect_name(parser);
    Node *node = jinja_new_node(parser, NODE_VARIABLE, NULL);
    node->name = name;
    node->slot = jinja_use_variable(parser->run, parser->around.scope, name, USE_READ);
    return node;
}

/* Adjacent strings are one. */
static Node *parse_constant(Parser *parser) {
    Value constant = advance(parser)->constant;
    while (constant.kind == KIND_STRING && parser->token->constant.kind == KIND_STRING) {
        constant.text =
            jinja_concatenate(parser->run, constant.text, advance(parser)->constant.text);
    }
    return new_constant(parser, constant);
}

static Node *parse_container(Parser *parser, NodeKind kind, const char *closing) {
    Node *node = jinja_new_node(parser, kind, NULL);
    for (Node **end = &node->items; jinja_has_next_item(parser, end == &node->items, closing);) {
        end = jinja_link(end, jinja_parse_expression(parser));
        if (kind == NODE_MAPPING) {
            jinja_expect(parser, ":");
            end = jinja_link(end, jinja_parse_expression(parser));
        }
    }
    return node;
}

static Node *parse_primary(Parser *parser) {
    if (parser->token->kind == TOKEN_NAME) {
        return parse_name(parser);
    }
    if (parser->token->kind == TOKEN_CONSTANT) {
        return parse_constant(parser);
    }
    if (jinja_accept(parser, "[")) {
        return parse_container(parser, NODE_LIST, "]");
    }
    if (jinja_accept(parser, "{")) {
        return parse_container(parser, NODE_MAPPING, "}");
    }
    if (!jinja_accept(parser, "(")) {
        jinja_fail_expecting(parser, "an expression");
    }
    Node *node = jinja_token_is(parser->token, ")") ? jinja_new_node(parser, NODE_TUPLE, NULL)
                                                    : jinja_parse_tuple(parser, true);
    jinja_expect(parser, ")");
    return node;
}

static Node *parse_argument(Parser *parser) {
    bool spreads_names = jinja_accept(parser, "**");
    if (spreads_names || jinja_accept(parser, "*")) {
        Node *spread = jinja_new_node(parser, NODE_SPREAD, jinja_parse_expression(parser));
        spread->operation = spreads_names ? OPERATOR_POWER : OPERATOR_MULTIPLY;
        return spread;
    }
    if (parser->token->kind != TOKEN_NAME || !jinja_token_is(parser->token + 1, "=")) {
        return jinja_parse_expression(parser);
    }
    Text name = jinja_expect_name(parser);
    advance(parser);
    Node *named = jinja_new_node(parser, NODE_NAMED, jinja_parse_expression(parser));
    named->name = name;
    return named;
}

/* After the opening bracket. */
static void parse_arguments(Parser *parser, Node *call) {
    bool is_past_plain = false;
    for (Node **end = &call->items; jinja_has_next_item(parser, !call->items, ")");) {
        Node *argument = parse_argument(parser);
        bool is_plain = argument->kind != NODE_NAMED && argument->kind != NODE_SPREAD;
        if (is_plain && is_past_plain) {
            jinja_fail(parser->run, "plain arguments must come first");
        }
        is_past_plain |= !is_plain;
        end = jinja_link(end, argument);
    }
}

static Node *parse_call(Parser *parser, Node *subject) {
    Node *call = jinja_new_node(parser, NODE_CALL, subject);
    parse_arguments(parser, call);
    return call;
}

static Node *parse_slice_edge(Parser *parser) {
    return jinja_token_is(parser->token, ":") || jinja_token_is(parser->token, "]")
               ? new_constant(parser, jinja_none())
               : jinja_parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *subject) {
    Node *node = jinja_new_node(parser, NODE_ITEM, subject);
    Node *first = jinja_token_is(parser->token, ":") ? new_constant(parser, jinja_none())
                                                     : jinja_parse_expression(parser);
    if (jinja_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->items = first;
        first->next = parse_slice_edge(parser);
        first->next->next = jinja_accept(parser, ":") ? parse_slice_edge(parser)
                                                      : new_constant(parser, jinja_none());
    } else {
        node->operand = first;
    }
    jinja_expect(parser, "]");
    return node;
}

static Node *parse_attribute(Parser *parser, Node *subject) {
    bool is_index = parser->token->constant.kind == KIND_INTEGER;
    Node *node = jinja_new_node(parser, is_index ? NODE_ITEM : NODE_ATTRIBUTE, subject);
    if (is_index) {
        node->operand = parse_constant(parser);
    } else {
        node->name = jinja_expect_name(parser);
    }
    return node;
}

static Node *parse_postfixes(Parser *parser, Node *node) {
    for (;;) {
        if (jinja_accept(parser, ".")) {
            node = parse_attribute(parser, node);
        } else if (jinja_accept(parser, "[")) {
            node = parse_subscript(parser, node);
        } else if (jinja_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

Node *jinja_parse_filter(Parser *parser, Node *subject) {
    Node *node = jinja_new_node(parser, NODE_FILTER, subject);
    node->name = jinja_expect_name(parser);
    node->builtin = jinja_find_filter(node->name);
    if (jinja_accept(parser, "(")) {
        parse_arguments(parser, node);
    }
    return node;
}

/* A test's one argument needs no brackets: `is divisibleby 3`. */
static bool starts_bare_argument(const Token *token) {
    if (token->kind == TOKEN_NAME) {
        return !jinja_token_is(token, "else") && !jinja_token_is(token, "or") &&
               !jinja_token_is(token, "and");
    }
    return token->kind == TOKEN_CONSTANT || jinja_token_is(token, "[") ||
           jinja_token_is(token, "{");
}

static Node *parse_test(Parser *parser, Node *subject) {
    bool is_negated = jinja_accept(parser, "not");
    Node *node = jinja_new_node(parser, NODE_TEST, subject);
    node->name = jinja_expect_name(parser);
    node->builtin = jinja_find_builtin(jinja_tests, node->name);
    if (jinja_accept(parser, "(")) {
        parse_arguments(parser, node);
    } else if (starts_bare_argument(parser->token)) {
        node->items = parse_postfixes(parser, parse_primary(parser));
    }
    return is_negated ? jinja_new_node(parser, NODE_NOT, node) : node;
}

static Node *parse_signed(Parser *parser) {
    bool is_negative = jinja_accept(parser, "-");
    if (!is_negative && !jinja_accept(parser, "+")) {
        return parse_postfixes(parser, parse_primary(parser));
    }
    jinja_descend(parser->run);
    Node *node = jinja_new_node(parser, NODE_SIGN, parse_signed(parser));
    node->operation = is_negative ? OPERATOR_SUBTRACT : OPERATOR_ADD;
    jinja_ascend(parser->run);
    return node;
}

static Node *parse_filtered(Parser *parser) {
    for (Node *node = parse_signed(parser);;) {
        if (jinja_accept(parser, "|")) {
            node = jinja_parse_filter(parser, node);
        } else if (jinja_accept(parser, "is")) {
            node = parse_test(parser, node);
        } else if (jinja_accept(parser, "(")) {
            node = parse_call(parser, node);
        } else {
            return node;
        }
    }
}

static bool accept_operator(Parser *parser, Level level, Operator *operation) {
    if (level == LEVEL_COMPARE && jinja_token_is(parser->token, "not") &&
        jinja_token_is(parser->token + 1, "in")) {
        parser->token += 2;
        *operation = OPERATOR_NOT_IN;
        return true;
    }
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level == level && jinja_accept(parser, operators[i].symbol)) {
            *operation = operators[i].operation;
            return true;
        }
    }
    return false;
}

static Node *parse_arithmetic(Parser *parser, Level level) {
    if (level > LEVEL_POWER) {
        return parse_filtered(parser);
    }
    Node *node = parse_arithmetic(parser, level + 1);
    for (Operator operation = OPERATOR_ADD; accept_operator(parser, level, &operation);) {
        node = jinja_new_node(parser, NODE_CALCULATE, node);
        node->operation = operation;
        node->operand = parse_arithmetic(parser, level + 1);
    }
    return node;
}

static Node *parse_comparison(Parser *parser) {
    Node *first = parse_arithmetic(parser, LEVEL_SUM);
    Node *links = NULL;
    Node **end = &links;
    for (Operator operation = OPERATOR_EQUAL; accept_operator(parser, LEVEL_COMPARE, &operation);) {
        Node *link = jinja_new_node(parser, NODE_COMPARE, parse_arithmetic(parser, LEVEL_SUM));
        link->operation = operation;
        end = jinja_link(end, link);
    }
    if (!links) {
        return first;
    }
    Node *node = jinja_new_node(parser, NODE_COMPARE, first);
    node->items = links;
    return node;
}

static Node *parse_not(Parser *parser) {
    jinja_descend(parser->run);
    Node *node = jinja_accept(parser, "not") ? jinja_new_node(parser, NODE_NOT, parse_not(parser))
                                             : parse_comparison(parser);
    jinja_ascend(parser->run);
    return node;
}

static Node *parse_logic(Parser *parser, NodeKind kind) {
    Node *node = kind == NODE_OR ? parse_logic(parser, NODE_AND) : parse_not(parser);
    while (jinja_accept(parser, kind == NODE_OR ? "or" : "and")) {
        node = jinja_new_node(parser, kind, node);
        node->operand = kind == NODE_OR ? parse_logic(parser, NODE_AND) : parse_not(parser);
    }
    return node;
}

Node *jinja_parse_expression(Parser *parser) {
    Node *node = parse_logic(parser, NODE_OR);
    while (jinja_accept(parser, "if")) {
        jinja_descend(parser->run);
        node = jinja_new_node(parser, NODE_CHOICE, node);
        node->condition = parse_logic(parser, NODE_OR);
        node->otherwise = jinja_accept(parser, "else")
                              ? jinja_parse_expression(parser)
                              : new_constant(parser, jinja_undefined(text_of("else")));
        jinja_ascend(parser->run);
    }
    return node;
}

static bool ends_tuple(const Token *token) {
    return jinja_token_is(token, ")") || jinja_token_is(token, "}}") || jinja_token_is(token, "%}");
}

Node *jinja_parse_tuple(Parser *parser, bool allows_choice) {
    Node *items = NULL;
    Node **end = &items;
    bool has_comma = false;
    do {
        end = jinja_link(end, allows_choice ? jinja_parse_expression(parser)
                                            : parse_logic(parser, NODE_OR));
        has_comma |= jinja_token_is(parser->token, ",");
    } while (jinja_accept(parser, ",") && !ends_tuple(parser->token));
    if (!has_comma) {
        return items;
    }
    Node *tuple = jinja_new_node(parser, NODE_TUPLE, NULL);
    tuple->items = items;
    return tuple;
}
