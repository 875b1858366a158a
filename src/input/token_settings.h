/* A record's settings that name tokens: stop_token_ids and logit_bias. */
#ifndef LLMBATCH_INPUT_TOKEN_SETTINGS_H
#define LLMBATCH_INPUT_TOKEN_SETTINGS_H

#include "fields.h"

MUST_CHECK bool token_settings_read(Fields *fields, int32_t vocab_size, Example *example,
                                    Error *reason);

#endif
