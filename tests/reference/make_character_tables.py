"""Prints src/text/tokenizer/character_tables.h, by asking `tokenizers` about every character.

Needs Python 3.11, whose Unicode 14 is that of Debian 12's Oniguruma. Pipe it through clang-format.
"""

import bisect
import unicodedata
from collections import defaultdict

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

CODES = [*range(1, 0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE1000)]
TEXT = "".join(map(chr, CODES))
OLD = {code: unicodedata.category(chr(code)) for code in CODES}


def size(code):
    return len(chr(code).encode())


def categories_in_patterns():
    found = {}
    for category in set(OLD.values()):
        split = pre_tokenizers.Split(Regex(rf"\P{{{category}}}+"), "removed")
        found |= {ord(c): category for run, _ in split.pre_tokenize_str(TEXT) for c in run}
    return found


def stand_ins(categories):
    """The nearest like character below, which tends to be of the same script too."""
    alike = defaultdict(list)
    for code in CODES:
        if categories[code] == OLD[code]:
            alike[OLD[code], size(code)].append(code)
    found = {}
    for code in CODES:
        if categories[code] != OLD[code]:
            choices = alike[categories[code], size(code)]
            found[code] = choices[max(bisect.bisect(choices, code) - 1, 0)]
    return found


def digits():
    pieces = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("aa".join(TEXT))
    return {ord(piece) for piece, _ in pieces if len(piece) == 1}


def word_characters():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.add_tokens([AddedToken("\0", single_word=True)])
    return {code for code in CODES if not tokenizer.encode("\0" + chr(code)).ids}


def inert():
    """Characters with a decomposition or a combining class that the library does not know."""
    found = set()
    decompose = normalizers.NFKD().normalize_str
    for code in CODES:
        between_marks = f"a\u0345{chr(code)}\u0334"
        if decompose(between_marks) != unicodedata.normalize("NFKD", between_marks):
            # Nor may its parts combine to it.
            found |= {code, ord(unicodedata.normalize("NFD", chr(code))[-1])}
    return found


def print_table(comment, kind, name, values):
    runs = []
    for code, value in sorted(values.items()):
        if runs and runs[-1][1:] == [code - 1, value]:
            runs[-1][1] = code
        else:
            runs.append([code, code, value])
    print(f"\n/* {comment} */\nstatic const {kind} {name}[] = {{")
    for first, last, value in runs:
        span = f"{{{first:#07x}, {last:#07x}}}"
        print(f"{{{span}, {value:#07x}}}," if value else f"{span},")
    print("};")


def main():
    assert unicodedata.unidata_version == "14.0.0"
    categories = categories_in_patterns()
    of_words = {"Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "Mc", "Me", "Nd", "Nl", "Pc"}
    print("/* Written by tests/reference/make_character_tables.py, for characters.c alone. */")
    print_table(
        "New in Unicode 15 and 16.", "NewCharacters", "new_characters", stand_ins(categories)
    )
    for comment, name, codes in (
        (
            "Digits outside the categories N.",
            "further_digits",
            {code for code in digits() if categories[code][0] != "N"},
        ),
        (
            "Parts of words outside the categories L, M, Nd, Nl and Pc.",
            "further_word_characters",
            {code for code in word_characters() if categories[code] not in of_words},
        ),
        ("Unknown to the normal forms, though in Unicode 14.", "inert_characters", inert()),
    ):
        print_table(comment, "CodeRange", name, dict.fromkeys(codes))


if __name__ == "__main__":
    main()
