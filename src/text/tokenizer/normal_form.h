/* Unicode's four normal forms, as edits: one for each character that changes, with its marks. */
#ifndef LLMBATCH_TOKENIZER_NORMAL_FORM_H
#define LLMBATCH_TOKENIZER_NORMAL_FORM_H

#include "rewrite.h"

typedef struct {
    bool composed;   /* the C of NFC and NFKC */
    bool compatible; /* the K */
} NormalForm;

/* Makes the edits of a rewrite that has been started. */
void normal_form_apply(NormalForm form, Rewrite *rewrite);

#endif
