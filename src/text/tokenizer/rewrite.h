/* Text that a step has changed, with the way back to the bytes that the user gave. */
#ifndef LLMBATCH_TOKENIZER_REWRITE_H
#define LLMBATCH_TOKENIZER_REWRITE_H

#include "llmbatch/text/tokenizer.h"

typedef struct Rewrite Rewrite;

/* Whole characters on their way through the steps. */
typedef struct {
    Text text;
    size_t offset;   /* of the text, in what it is a part of */
    Rewrite *within; /* NULL for the user's text */
} TextPiece;

typedef struct {
    ByteRange before, after;
} RewriteEdit;

/* All zeros is ready for rewrite_start(). */
struct Rewrite {
    TextPiece input;
    Buffer output;
    ARRAY(RewriteEdit) edits;
    size_t cursor; /* look-ups come nearly in order, and go on from the edit of the last */
};

static inline TextPiece piece_part(const TextPiece *piece, ByteRange range) {
    Text text = {piece->text.data + range.start, range.end - range.start};
    return (TextPiece){text, piece->offset + range.start, piece->within};
}

/* The whole characters of the user's text that a non-empty `range` of the piece came from. */
ByteRange piece_source(const TextPiece *piece, ByteRange range);

void rewrite_start(Rewrite *rewrite, const TextPiece *input);

/* Edits come in order and do not overlap. */
void rewrite_replace(Rewrite *rewrite, ByteRange range, Text replacement);

/* The one edit that puts `prefix` before the first character, which becomes its source. */
void rewrite_prepend(Rewrite *rewrite, Text prefix);

/* The result, valid until the next start. Without edits it is the input. */
TextPiece rewrite_finish(Rewrite *rewrite);

void rewrite_free(Rewrite *rewrite);

#endif
