#include "llmbatch/text/regex.h"

#include "tokenizer/pattern.h"

bool regex_matches_start(Text expression, Text text) {
    Pattern pattern = {0};
    Error unused;
    bool matches = pattern_set_regex(&pattern, expression, &unused);
    if (matches) {
        PatternSearch search = {0};
        ByteRange first;
        pattern_search_start(&search, &pattern, text);
        matches = pattern_search_next(&search, &first, &unused) && first.start == 0;
        pattern_search_free(&search);
    }
    pattern_free(&pattern);
    return matches;
}
