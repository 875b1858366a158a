"""What AutoTokenizer gives, in the form of tests/support/tools/tokenizer_probe.c."""

import random

from tokenizers import pre_tokenizers
from transformers import AutoTokenizer


class Oracle:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.backend = self.tokenizer.backend_tokenizer
        model = self.backend.model
        self.byte_level = "ByteLevel" in str(self.backend.pre_tokenizer)
        self.drops_characters = not (self.byte_level or model.byte_fallback or model.unk_token)
        self.missing_bytes = {
            c for c in pre_tokenizers.ByteLevel.alphabet() if model.token_to_id(c) is None
        }
        self.spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)

    def added_tokens(self):
        return [token.content for token in self.tokenizer.added_tokens_decoder.values()]

    def _has_true_offsets(self, text):
        """The library's offsets slip after a character that its model drops, and leave out some of
        those that a normaliser joins. There, ours are checked by their properties."""
        if self.drops_characters:
            return False
        if self.byte_level and self.missing_bytes and text:
            spelled = self.spell.pre_tokenize_str(text)[0][0]
            if not self.missing_bytes.isdisjoint(spelled):
                return False
        if self.backend.normalizer is None:
            return True
        plain = text.replace("▁", " ")
        return self.backend.normalizer.normalize_str(text).replace("▁", " ") in (plain, " " + plain)

    def _encoded(self, text, encoding):
        ids, offsets, own = encoding.ids, encoding.offsets, encoding.special_tokens_mask
        if own[:2] == [1, 0] and ids[0] == ids[1]:  # we add no second BOS
            ids, offsets, own = ids[1:], offsets[1:], own[1:]
        if own[-1:] == [1] and 0 in own:  # and put an EOS at the end of the text
            offsets[-1] = (len(text), len(text))
        if not self._has_true_offsets(text):
            return {"ids": ids}
        return {"ids": ids, "offsets": [place for pair in offsets for place in pair]}

    def _with_decoding(self, answers):
        ids = [answer["ids"] for answer in answers]
        texts = self.backend.decode_batch(ids, skip_special_tokens=False)
        plains = self.backend.decode_batch(ids, skip_special_tokens=True)
        return [a | {"text": t, "plain": p} for a, t, p in zip(answers, texts, plains, strict=True)]

    def encode(self, texts):
        encodings = self.tokenizer(texts, verbose=False).encodings
        return self._with_decoding(list(map(self._encoded, texts, encodings)))

    def decode(self, id_lists):
        return self._with_decoding([{"ids": ids} for ids in id_lists])

    def random_ids(self, count, seed):
        """Lists of ids: many are low, where single bytes lie, and a few have no token."""
        rng = random.Random(seed)
        limits = (min(len(self.tokenizer), 1300), len(self.tokenizer) + 5)
        return [
            [rng.randrange(rng.choice(limits)) for _ in range(rng.randrange(8))]
            for _ in range(count)
        ]
