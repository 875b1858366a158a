/* Cuts a template into tokens, and applies its white space control. */
#ifndef LLMBATCH_TEXT_TEMPLATE_LEXER_H
#define LLMBATCH_TEXT_TEMPLATE_LEXER_H

#include "value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,     /* outside the tags */
    TOKEN_NAME,     /* or keyword */
    TOKEN_CONSTANT, /* a string or a number */
    TOKEN_SYMBOL,   /* an operator, a bracket, or one of {{ }} {% %} */
} TokenKind;

typedef struct {
    TokenKind kind;
    int line;
    Text text;
    Value constant;
} Token;

/* The last is TOKEN_END. None points into `source`. */
const Token *jinja_tokenize(Run *run, Text source);

#endif
