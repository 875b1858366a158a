/* The forms of record that INPUT_REVISION 1 reads in another way than revision 0 did. */
#ifndef LLMBATCH_INPUT_REVISED_FORMS_H
#define LLMBATCH_INPUT_REVISED_FORMS_H

#include "llmbatch/input/example.h"

/* Goes by the record's fields alone: a template that ignores them gives the same row either way. */
bool record_has_revised_form(const ExampleRules *rules, const Record *record);

#endif
