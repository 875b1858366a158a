"""Seeded strings that are hard on a tokenizer."""

import random

PROSE = (
    "The teacher's answer wasn't short, and they'll say it's what I'd asked for. WE'RE DONE, "
    "I'M sure; you've seen McDonald's iPhone, XMLHttpRequest and NASA. Größe naïve café señor "
    "Łódź İstanbul ǅungla tiếng Việt Привет, как дела? Всё хорошо. Καλημέρα κόσμε ΟΔΟΣ "
    "שָׁלוֹם עולם مرحبًا بالعالم नमस्ते दुनिया क़लम বাংলা தமிழ் สวัสดีครับ ภาษาไทย བོད་ཡིག "
    "你好，世界。今天天气很好 日本語のテキストです、カタカナ ﾊﾝｶｸｶﾞ 안녕하세요 세계 ქართული አማርኛ"
)
CODE = (
    "def main(argv):\n    return {\"a\": [1, 2.5e-3], 'b': None}  # done\r\n"
    'for (int i = 0; i < n; i++) {\n\t\tx[i] += y->z;\n}\n\n// a/b//\n/ <div class="x"></div> '
    "https://example.org/a?b=c&d=%20 $12,345.67 2024-01-31 0xDEADBEEF \\frac{a}{b} 1234567890123"
)
SPACES = [" ", " ", "  ", "\n", "\n\n", "\r\n", "\r", "\t", " " * 9, " \n ", "▁", "▁▁"]
SPACES += [*"\v\f\x1c\x1f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u2029\u202f\u3000\ufeff"]
ODDITIES = [
    *("😀", "👩\u200d👩\u200d👧", "👍🏽", "🇸🇪", "❤\ufe0f", "1\ufe0f\u20e3", "\U0001fae9"),
    *("'s", "'S", "'ſ", "'LL", "'Re", "'", "’s", "\0", "\x04", "\x7f", "\ufffd", "<0x41>", "Ġ"),
    *("e\u0301", "a\u0307\u0323", "\u0344", "\u212b", "\u0958", "\u09c7\u09be", "\u0f73", "\u0301"),
    *("\u1112\u1161\u11ab", "가\u11a8", "가\u11a7", "\U00011935\U00011930", "a\u0345\u1df6\u0334"),
    *(
        "ﬁ",
        "\ufdfa",
        "²",
        "½",
        "Ⅷ",
        "٣٤٥",
        "㉿",
        "\u32ff",
        "Ⓐ",
        "\ua7cb",
        "\U00010d40",
        "\U0002ebf0",
    ),
]
BLOCKS = [(0, 0x80), (0x80, 0x300), (0x300, 0x370), (0x370, 0x1100), (0x1100, 0x1200)]
BLOCKS += [(0x1200, 0x3400), (0x4E00, 0xD800), (0xE000, 0x10000), (0x10000, 0x20000)]
BLOCKS += [(0x1F300, 0x1FB00), (0x20000, 0x110000)]


def _slice(rng, text):
    start = rng.randrange(len(text))
    return text[start : start + rng.randrange(1, 24)]


def _fragment(rng, tokens):
    kind = rng.randrange(12)
    if kind < 4:
        return _slice(rng, PROSE if kind else CODE)
    if kind < 7:
        return rng.choice(SPACES) * rng.choice((1, 1, 1, 2, 5))
    if kind < 9:
        return rng.choice(ODDITIES) * rng.choice((1, 1, 1, 4))
    if kind < 11 or not tokens:
        block = rng.choice(BLOCKS)
        return "".join(chr(rng.randrange(*block)) for _ in range(rng.randrange(1, 4)))
    token = rng.choice(tokens)
    return token if rng.randrange(4) else _slice(rng, token)


def strings(count, seed, tokens=()):
    """`tokens` are a tokenizer's added ones, which turn up whole and in parts."""
    rng = random.Random(seed)
    return ["".join(_fragment(rng, tokens) for _ in range(rng.randrange(8))) for _ in range(count)]
