/* Regular expressions outside the tokenizer. <regex.h> will not do: Oniguruma may export its own
 * regcomp(), with another regex_t, and then the linker takes that one. */
#ifndef LLMBATCH_TEXT_REGEX_H
#define LLMBATCH_TEXT_REGEX_H

#include "llmbatch/base/buffer.h"

/* As Python's re.match(), in Oniguruma's syntax. An expression that is not valid matches nothing.
 * `text` is valid UTF-8. */
bool regex_matches_start(Text expression, Text text);

#endif
