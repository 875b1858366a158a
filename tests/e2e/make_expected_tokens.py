"""Trains the two small tokenizer models, and records what AutoTokenizer gives for each case.

PYTHONPATH=tests python tests/e2e/make_expected_tokens.py
"""

import gzip
import json
import tempfile

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from support import tokenizer_cases as cases
from support import varied_text
from support.tokenizer_oracle import Oracle

SPECIAL = [token["content"] for token in cases.SPECIAL]


def train(tokenizer, **options):
    """Each text is one word, so that merges cross spaces and a wrong split shows in the ids."""
    trainer = trainers.BpeTrainer(max_token_length=6, show_progress=False, **options)
    tokenizer.train_from_iterator(varied_text.strings(3000, seed=1), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocab": model["vocab"], "merges": model["merges"]}


def train_bytes():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    model = train(tokenizer, vocab_size=900, special_tokens=SPECIAL, initial_alphabet=alphabet)
    del model["merges"][-100:]  # only ignore_merges reaches these tokens
    return model


def train_pieces():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    special = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
    model = train(tokenizer, vocab_size=800, special_tokens=special, limit_alphabet=200)
    model["merges"] = [" ".join(pair) for pair in model["merges"][:-30]]  # the older spelling
    return model


def main():
    trained = {"bytes": train_bytes(), "pieces": train_pieces()}
    texts = varied_text.strings(40, seed=2, tokens=cases.TOKENS)
    texts += [" a ".join(cases.TOKENS), "  ".join(cases.TOKENS), "".join(cases.TOKENS), "<s><s>"]
    texts += ["".join(varied_text.ODDITIES), "I'M 12345 we'll\n\n  aB/\n/", "words word_ <R>\n\n\n"]
    expected = {"models": trained, "texts": texts, "answers": {}}
    for name, case in cases.CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            oracle = Oracle(cases.write_folder(folder, case, trained))
        expected["answers"][name] = oracle.encode(texts) + oracle.decode(oracle.random_ids(10, 3))
    content = json.dumps(expected, ensure_ascii=False, separators=(",", ":"))
    cases.EXPECTED.write_bytes(gzip.compress(content.encode(), mtime=0))


if __name__ == "__main__":
    main()
