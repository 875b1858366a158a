/* Numbers as JSON. A reply has millions, and printf would take most of the time of writing it.
 * Each function writes at most MAX_NUMERAL_BYTES, with no NUL to rely on, and returns their end. */
#ifndef LLMBATCH_SERVE_NUMERALS_H
#define LLMBATCH_SERVE_NUMERALS_H

#include "llmbatch/base/common.h"

enum { MAX_NUMERAL_BYTES = 24 };

char *numeral_of_count(char *at, uint32_t count);

/* Of a finite value, in nine digits, which read back as the same bits. */
char *numeral_of_float(char *at, float value);

#endif
