#include "numerals.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* With a point before the last `decimals` digits, if there are any. */
static char *write_digits(char *at, uint32_t number, int decimals) {
    char digits[MAX_NUMERAL_BYTES];
    char *first = digits + sizeof digits;
    for (int place = 0; number > 0 || place <= decimals; place++, number /= 10) {
        if (place > 0 && place == decimals) {
            *--first = '.';
        }
        *--first = (char)('0' + number % 10);
    }
    return mempcpy(at, first, (size_t)(digits + sizeof digits - first));
}

char *numeral_of_count(char *at, uint32_t count) {
    return write_digits(at, count, 0);
}

char *numeral_of_float(char *at, float value) {
    double size = fabs((double)value);
    if (size < 1e-9 || size >= 1e3) {
        return at + snprintf(at, MAX_NUMERAL_BYTES, "%.8e", (double)value);
    }
    /* These powers of ten are exact, and the product's error is far below the ninth digit. */
    int decimals = 6;
    double scale = 1e6;
    while (size * scale < 1e8) {
        scale *= 10;
        decimals++;
    }
    if (value < 0) {
        *at++ = '-';
    }
    return write_digits(at, (uint32_t)lrint(size * scale), decimals);
}
