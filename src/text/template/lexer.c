#include "lexer.h"

#include <ctype.h>
#include <errno.h>
#include <utf8proc.h>

typedef struct {
    Run *run;
    const char *start, *at, *end; /* a NUL stands at the end and nowhere else */
    Token *tokens;
    size_t count;
} Lexer;

static Text between(const char *start, const char *end) {
    return (Text){start, (size_t)(end - start)};
}

static void move_to(Lexer *lexer, const char *place) {
    for (; lexer->at < place; lexer->at++) {
        lexer->run->line += *lexer->at == '\n';
    }
}

static bool take(Lexer *lexer, const char *string) {
    bool found = strncmp(lexer->at, string, strlen(string)) == 0;
    lexer->at += found ? strlen(string) : 0;
    return found;
}

static const char *after_spaces(const Lexer *lexer, const char *place) {
    return jinja_strip(lexer->run, between(place, lexer->end), NULL, STRIP_LEFT).data;
}

static void add_token(Lexer *lexer, TokenKind kind, Text text, Value constant) {
    lexer->tokens = jinja_grow(lexer->run, lexer->tokens, lexer->count, sizeof(Token));
    lexer->tokens[lexer->count++] = (Token){kind, lexer->run->line, text, constant};
}

static void add_symbol(Lexer *lexer, const char *symbol) {
    add_token(lexer, TOKEN_SYMBOL, text_of(symbol), jinja_none());
}

/* Adds the text up to `tag`, less the white space that the tag removes, and moves into the tag. */
static void read_text(Lexer *lexer, const char *tag) {
    Text text = between(lexer->at, tag);
    int sign = tag < lexer->end ? (uint8_t)tag[2] : '+';
    if (sign == '-') {
        text = jinja_strip(lexer->run, text, NULL, STRIP_RIGHT);
    } else if (sign != '+' && tag[1] != '{') { /* lstrip_blocks */
        const char *newline = memrchr(text.data, '\n', text.size);
        const char *line = newline ? newline + 1 : text.data;
        if ((line == lexer->start || line[-1] == '\n') && after_spaces(lexer, line) == tag) {
            text = between(text.data, line);
        }
    }
    if (text.size > 0) {
        add_token(lexer, TOKEN_TEXT, text, jinja_string(text));
    }
    move_to(lexer, tag < lexer->end ? tag + 2 + (sign == '-' || sign == '+') : tag);
}

/* Takes `closing` with its sign and the white space that it removes. */
static bool take_closing(Lexer *lexer, const char *closing) {
    bool is_block = closing[0] != '}';
    char sign = *lexer->at;
    bool has_sign = sign == '-' || (sign == '+' && is_block);
    if (strncmp(lexer->at + has_sign, closing, 2) != 0) {
        return false;
    }
    const char *after = lexer->at + has_sign + 2;
    if (sign == '-') {
        after = after_spaces(lexer, after);
    } else if (is_block && !has_sign && *after == '\n') { /* trim_blocks */
        after++;
    }
    move_to(lexer, after);
    return true;
}

static int digit_value(char digit) {
    if (isdigit((uint8_t)digit)) {
        return digit - '0';
    }
    return isxdigit((uint8_t)digit) ? tolower(digit) - 'a' + 10 : INT8_MAX;
}

static void read_coded_character(Lexer *lexer, int base, int least_digits, int most_digits) {
    int64_t code = 0;
    int count = 0;
    for (; count < most_digits && digit_value(*lexer->at) < base; count++) {
        code = code * base + digit_value(*lexer->at++);
    }
    if (count < least_digits || code > INT32_MAX || !utf8proc_codepoint_valid((int32_t)code)) {
        jinja_fail(lexer->run, "an escape in a string names no character");
    }
    jinja_write_character(lexer->run, (int32_t)code);
}

static void read_escape(Lexer *lexer) {
    static const char *const simple[UINT8_MAX + 1] = {
        ['n'] = "\n", ['t'] = "\t",  ['r'] = "\r", ['a'] = "\a", ['b'] = "\b", ['f'] = "\f",
        ['v'] = "\v", ['\\'] = "\\", ['"'] = "\"", ['\''] = "'", ['\n'] = ""};
    uint8_t letter = (uint8_t)*lexer->at;
    if (simple[letter]) {
        jinja_write_string(lexer->run, simple[letter]);
        move_to(lexer, lexer->at + 1);
    } else if (digit_value(*lexer->at) < 8) {
        read_coded_character(lexer, 8, 1, 3);
    } else if (take(lexer, "x") || take(lexer, "u") || take(lexer, "U")) {
        int digits = letter == 'x' ? 2 : letter == 'u' ? 4 : 8;
        read_coded_character(lexer, 16, digits, digits);
    } else if (letter == 'N' || letter > 0x7f) {
        jinja_fail(lexer->run, "this escape in a string is not supported");
    } else {
        jinja_write_string(lexer->run, "\\");
    }
}

static Value read_string(Lexer *lexer) {
    Run *run = lexer->run;
    int first_line = run->line;
    size_t start = run->output->size;
    char quote = *lexer->at++;
    while (*lexer->at != quote) {
        if (lexer->at == lexer->end) {
            run->line = first_line;
            jinja_fail(run, "a string is not closed");
        }
        if (take(lexer, "\\")) {
            read_escape(lexer);
        } else {
            jinja_write(run, (Text){lexer->at, 1});
            move_to(lexer, lexer->at + 1);
        }
    }
    lexer->at++;
    return jinja_string(jinja_take(run, start));
}

/* Copies digits to the output, without the underscores that may group them. */
static void copy_digits(Lexer *lexer, int base) {
    while (digit_value(lexer->at[*lexer->at == '_']) < base) {
        take(lexer, "_");
        jinja_write(lexer->run, (Text){lexer->at++, 1});
    }
}

/* Copies a point or an exponent's mark of `size` bytes with its digits, if digits follow it. */
static bool copy_float_part(Lexer *lexer, size_t size) {
    if (!isdigit((uint8_t)lexer->at[size])) {
        return false;
    }
    jinja_write(lexer->run, (Text){lexer->at, size});
    lexer->at += size;
    copy_digits(lexer, 10);
    return true;
}

static int take_base(Lexer *lexer) {
    int letter = lexer->at[0] == '0' ? tolower((uint8_t)lexer->at[1]) : 0;
    int base = letter == 'x' ? 16 : letter == 'o' ? 8 : letter == 'b' ? 2 : 10;
    if (base == 10 || digit_value(lexer->at[2]) >= base) {
        return 10;
    }
    lexer->at += 2;
    return base;
}

static Value read_number(Lexer *lexer) {
    Run *run = lexer->run;
    size_t start = run->output->size;
    bool is_index = lexer->at[-1] == '.'; /* as in pairs.0.1 */
    int base = take_base(lexer);
    copy_digits(lexer, base);
    bool is_float = false;
    if (base == 10 && !is_index) {
        is_float = *lexer->at == '.' && copy_float_part(lexer, 1);
        if (*lexer->at == 'e' || *lexer->at == 'E') {
            is_float |= copy_float_part(lexer, lexer->at[1] == '+' || lexer->at[1] == '-' ? 2 : 1);
        }
    }
    const char *digits = run->output->data + start;
    errno = 0;
    Value number =
        is_float ? jinja_float(strtod(digits, NULL)) : jinja_integer(strtoll(digits, NULL, base));
    if (!is_float && errno) {
        jinja_fail(run, "integers beyond 64 bits are not supported");
    }
    if (!is_float && base == 10 && digits[0] == '0' && number.integer != 0) {
        jinja_fail(run, "an integer cannot start with 0");
    }
    buffer_truncate(run->output, start);
    return number;
}

static bool take_name(Lexer *lexer) {
    Text rest = between(lexer->at, lexer->end);
    size_t size = 0;
    for (size_t at = 0; at < rest.size; size = at) {
        int32_t code = jinja_next_character(rest, &at);
        utf8proc_category_t category = utf8proc_category(code);
        bool is_letter = category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO;
        if (!is_letter && code != '_' && (code < '0' || code > '9')) {
            break;
        }
    }
    lexer->at += size;
    return size > 0;
}

/* Returns 1 for a bracket that opens, -1 for one that closes, else 0. */
static int read_symbol(Lexer *lexer) {
    static const char *const symbols[] = {"//", "**", "==", "!=", "<=", ">=", "+", "-", "*",
                                          "/",  "%",  "~",  "<",  ">",  "=",  ".", ":", "|",
                                          ",",  "(",  ")",  "[",  "]",  "{",  "}"};
    for (size_t i = 0; i < COUNT_OF(symbols); i++) {
        if (take(lexer, symbols[i])) {
            add_symbol(lexer, symbols[i]);
            return (strchr("([{", symbols[i][0]) != NULL) - (strchr(")]}", symbols[i][0]) != NULL);
        }
    }
    Text rest = between(lexer->at, lexer->end);
    rest.size = jinja_character_offset(lexer->run, rest, 1);
    jinja_fail(lexer->run, "unexpected character '%s'", jinja_shown(lexer->run, rest));
}

static void read_tag(Lexer *lexer, const char *opening, const char *closing) {
    add_symbol(lexer, opening);
    int first_line = lexer->run->line;
    int open_brackets = 0;
    for (;;) {
        move_to(lexer, after_spaces(lexer, lexer->at));
        const char *start = lexer->at;
        int line = lexer->run->line;
        if (start == lexer->end) {
            lexer->run->line = first_line;
            jinja_fail(lexer->run, "'%s' is not closed", opening);
        }
        if ((open_brackets <= 0 || closing[0] == '%') && take_closing(lexer, closing)) {
            add_symbol(lexer, closing);
            lexer->tokens[lexer->count - 1].line = line;
            return;
        }
        if (*start == '"' || *start == '\'' || isdigit((uint8_t)*start)) {
            Value constant = isdigit((uint8_t)*start) ? read_number(lexer) : read_string(lexer);
            add_token(lexer, TOKEN_CONSTANT, between(start, lexer->at), constant);
        } else if (take_name(lexer)) {
            add_token(lexer, TOKEN_NAME, between(start, lexer->at), jinja_none());
        } else {
            open_brackets += read_symbol(lexer);
        }
    }
}

static void skip_comment(Lexer *lexer) {
    const char *closing = strstr(lexer->at, "#}");
    if (!closing) {
        jinja_fail(lexer->run, "a comment is not closed");
    }
    bool has_sign = closing > lexer->at && (closing[-1] == '-' || closing[-1] == '+');
    move_to(lexer, closing - has_sign);
    take_closing(lexer, "#}");
}

/* Where the block tag at `tag` closes, if it holds only `word`; else NULL. */
static const char *closing_after_word(const Lexer *lexer, const char *tag, const char *word) {
    const char *at = after_spaces(lexer, tag + 2 + (tag[2] == '-' || tag[2] == '+'));
    if (strncmp(at, word, strlen(word)) != 0) {
        return NULL;
    }
    at = after_spaces(lexer, at + strlen(word));
    return strncmp(at + (*at == '-' || *at == '+'), "%}", 2) == 0 ? at : NULL;
}

static void read_raw(Lexer *lexer, const char *closing) {
    move_to(lexer, closing);
    if (!take(lexer, "%}")) { /* trim_blocks does not apply here */
        take_closing(lexer, "%}");
    }
    for (const char *tag = lexer->at; (tag = strstr(tag, "{%")); tag += 2) {
        closing = closing_after_word(lexer, tag, "endraw");
        if (closing) {
            read_text(lexer, tag);
            move_to(lexer, closing);
            take_closing(lexer, "%}");
            return;
        }
    }
    jinja_fail(lexer->run, "'raw' is not closed");
}

/* Copies the source with \n for every line end, and without its last one. */
static Lexer start_lexer(Run *run, Text source) {
    char *copy = jinja_allocate(run, source.size + 1, 1);
    size_t size = 0;
    for (size_t at = 0; at < source.size;) {
        int32_t code = 0;
        ptrdiff_t length = utf8proc_iterate((const uint8_t *)source.data + at,
                                            (ptrdiff_t)(source.size - at), &code);
        if (length < 0 || code == 0) {
            jinja_fail(run, "the template is not UTF-8 text");
        }
        if (code != '\n' || at == 0 || source.data[at - 1] != '\r') {
            memcpy(copy + size, code == '\r' ? "\n" : source.data + at, (size_t)length);
            run->line += copy[size] == '\n';
            size += (size_t)length;
        }
        at += (size_t)length;
    }
    if (size > 0 && copy[size - 1] == '\n') {
        copy[--size] = '\0';
    }
    run->line = 1;
    return (Lexer){.run = run, .start = copy, .at = copy, .end = copy + size};
}

const Token *jinja_tokenize(Run *run, Text source) {
    Lexer lexer = start_lexer(run, source);
    while (lexer.at < lexer.end) {
        const char *tag = lexer.at;
        while (tag < lexer.end && !(tag[0] == '{' && tag[1] && strchr("{%#", tag[1]))) {
            tag++;
        }
        read_text(&lexer, tag);
        if (tag == lexer.end) {
            break;
        }
        const char *raw_closing = tag[1] == '%' ? closing_after_word(&lexer, tag, "raw") : NULL;
        if (raw_closing) {
            read_raw(&lexer, raw_closing);
        } else if (tag[1] == '#') {
            skip_comment(&lexer);
        } else {
            read_tag(&lexer, tag[1] == '{' ? "{{" : "{%", tag[1] == '{' ? "}}" : "%}");
        }
    }
    add_token(&lexer, TOKEN_END, text_of(""), jinja_none());
    return lexer.tokens;
}
