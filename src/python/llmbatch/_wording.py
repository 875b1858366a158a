"""Text for people to read, in a terminal or on a page."""

import unicodedata

# Controls, direction marks and other characters that draw nothing or change their neighbours.
_HIDDEN_CATEGORIES = {"Cc", "Cf", "Cs", "Zl", "Zp"}
_JOINERS = "\u200c\u200d"  # Persian, the Indic scripts and emoji are misspelled without them


def visible(text: str, keep: str = "") -> str:
    """The text with its hidden characters, except those in `keep`, written as escapes."""
    if text.isprintable():
        return text
    keep += _JOINERS
    return "".join(
        c.encode("unicode_escape").decode()
        if unicodedata.category(c) in _HIDDEN_CATEGORIES and c not in keep
        else c
        for c in text
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
