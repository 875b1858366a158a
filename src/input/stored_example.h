/* What a row of an output folder gives an example. */
#ifndef LLMBATCH_INPUT_STORED_EXAMPLE_H
#define LLMBATCH_INPUT_STORED_EXAMPLE_H

#include "llmbatch/input/example.h"

/* Sets all but the rows and the generation's settings. The query ids are those of every target that
 * the rules leave before any cut, in order. */
MUST_CHECK bool stored_example_read(const ExampleRules *rules, Text record, Example *example,
                                    Error *reason);

#endif
