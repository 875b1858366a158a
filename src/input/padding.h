/* Arrow gives the objects of a column the members of them all, and fills the gaps with null.
 * These take such members out again, in place. JSON inside a string was never padded. */
#ifndef LLMBATCH_INPUT_PADDING_H
#define LLMBATCH_INPUT_PADDING_H

#include "llmbatch/base/json.h"

/* Of one object, not of those in it. Does nothing to other values. */
void padding_drop(json_t *object);

/* At every depth. A null stays as the default or the constant of a type that allows null. */
void padding_drop_from_schema(json_t *schema);

/* At every depth. A null stays where `schema`, which may be NULL, requires that member. */
void padding_drop_from_value(json_t *value, const json_t *schema);

#endif
