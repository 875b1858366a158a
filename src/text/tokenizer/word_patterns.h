/* The patterns by which well-known models cut text into words, matched by hand: Oniguruma takes
 * longer over them than all the rest of tokenising, and its memory grows with the word. */
#ifndef LLMBATCH_TOKENIZER_WORD_PATTERNS_H
#define LLMBATCH_TOKENIZER_WORD_PATTERNS_H

#include "llmbatch/base/buffer.h"

#define WORDS_OF_GPT2                                                                              \
    "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+"

#define WORDS_WITH_NUMBERS(number)                                                                 \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" number                           \
    "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS_OF_LLAMA3 WORDS_WITH_NUMBERS("\\p{N}{1,3}")
#define WORDS_OF_QWEN2 WORDS_WITH_NUMBERS("\\p{N}")

/* Qwen2's, with combining marks kept in their words. */
#define WORDS_OF_QWEN3_5                                                                           \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}|"                   \
    " ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

#define WORDS_OF_TEKKEN                                                                            \
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]*[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]+|"   \
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]+[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]*|"   \
    "\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

/* The end of the match that starts at `at`, within valid UTF-8. These patterns match anywhere. */
typedef size_t WordMatcher(Text text, size_t at);

/* NULL unless `source` is exactly one of the patterns above. */
WordMatcher *word_matcher_for(Text source);

#endif
