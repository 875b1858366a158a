/* What the parsers of statements and of expressions share. */
#ifndef LLMBATCH_TEXT_TEMPLATE_PARSER_H
#define LLMBATCH_TEXT_TEMPLATE_PARSER_H

#include "lexer.h"
#include "syntax.h"

/* What the statement being read stands within. */
typedef struct {
    Scope *scope;
    bool in_branch; /* of an `if` in this scope */
    bool in_loop;
} Surroundings;

typedef struct {
    Run *run;
    const Token *token; /* the next */
    Template *template;
    Scope *last_scope;
    Surroundings around;
} Parser;

/* Whether the token is that keyword or symbol. */
static inline bool jinja_token_is(const Token *token, const char *word) {
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) &&
           jinja_text_is(token->text, word);
}

bool jinja_accept(Parser *parser, const char *word);
void jinja_expect(Parser *parser, const char *word);
Text jinja_expect_name(Parser *parser);
NO_RETURN void jinja_fail_expecting(Parser *parser, const char *wanted);

/* Before each item of a list in brackets: takes the comma, or takes `closing` and returns false. */
bool jinja_has_next_item(Parser *parser, bool is_first, const char *closing);

/* At the line of the last token taken. */
ALLOCATES Node *jinja_new_node(Parser *parser, NodeKind kind, Node *subject);

/* Puts `node` at the end of a list, and returns the new end. */
static inline Node **jinja_link(Node **end, Node *node) {
    *end = node;
    return &node->next;
}

ALLOCATES Node *jinja_parse_expression(Parser *parser);

/* Expressions with commas between them make a tuple. Where `if` has a meaning of its own, as after
 * a loop's list, `allows_choice` is false. */
Node *jinja_parse_tuple(Parser *parser, bool allows_choice);

/* After the bar. */
Node *jinja_parse_filter(Parser *parser, Node *subject);

#endif
