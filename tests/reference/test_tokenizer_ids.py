"""Ids, offsets and decoding against AutoTokenizer."""

import gc
import json
import shutil
import unicodedata
from functools import cache
from pathlib import Path

import pytest

import real_tokenizers
from support import tokenizer_cases as cases
from support import varied_text
from support.model_folders import edit_json
from support.tokenizer_oracle import Oracle


@pytest.fixture(autouse=True)
def _without_garbage_collection():
    """It would spend a third of the time on walking through the answers."""
    gc.disable()
    yield
    gc.enable()


@cache
def small_models():
    return cases.read_expected()["models"]


def real_folder(name):
    try:
        return real_tokenizers.folder(name)
    except real_tokenizers.UnavailableError as error:
        pytest.skip(str(error))


def changed_copy(name, files):
    folder = shutil.copytree(real_folder(name), Path("changed"))
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def assert_same(folder, count, tokens=()):
    oracle = Oracle(folder)
    texts = varied_text.strings(count, seed=4, tokens=[*oracle.added_tokens()[:12], *tokens])
    id_lists = oracle.random_ids(count // 10, seed=5)
    expected = oracle.encode(texts)
    cases.assert_answers(folder, texts + id_lists, expected + oracle.decode(id_lists))
    return sum("offsets" in answer for answer in expected) / count


@pytest.mark.parametrize("name", real_tokenizers.NAMES)
def test_real_tokenizer(name):
    count = 30_000 if name in ("qwen2", "qwen3.6") else 100_000  # these two share most steps
    share_with_offsets = assert_same(real_folder(name), count)
    assert share_with_offsets > 0.5


@pytest.mark.parametrize("model_type", ["llama", "gemma"])
def test_sentencepiece_classes_on_mistrals_vocabulary(model_type):
    files = cases.configured(model_type, f"{model_type.title()}Tokenizer", legacy=True)
    assert_same(changed_copy("mistral", files), 10_000)


def test_mistrals_pattern_is_fixed_on_request():
    files = cases.configured("mistral", "PreTrainedTokenizerFast", fix_mistral_regex=True)
    assert_same(changed_copy("llama3", files), 2000)


@pytest.mark.parametrize("name", cases.CASES)
def test_small_tokenizer(name):
    assert_same(cases.write_folder("small", cases.CASES[name], small_models()), 1500, cases.TOKENS)


def assigned_planes(context):
    """Every character of the planes in use, but for private ones, each put into `context`."""
    ranges = (0, 0xD800), (0xF900, 0x20100), (0x2A600, 0x33500), (0xE0000, 0xE0200)
    return [
        "".join(context.replace("@", chr(code)) for code in range(start, min(start + 64, end)))
        for first, end in ranges
        for start in range(first, end, 64)
    ]


def one_token_a_word(**steps):
    """A tokenizer whose offsets show each cut, and whose tokens are few."""
    case = cases.of_pieces(model={"byte_fallback": False}, normalizer=None, **steps)
    return cases.write_folder(
        "cuts", case, {"pieces": {"vocab": {"<unk>": 0, "<s>": 1}, "merges": []}}
    )


@pytest.mark.parametrize(
    ("context", "steps"),
    [
        ("a@A@a!@1", {"pre_tokenizer": cases.split(Regex=cases.PATTERNS["tekken"])}),
        ("1'@a @", {"pre_tokenizer": cases.split(Regex=cases.PATTERNS["llama3"])}),
        ("@a", {"pre_tokenizer": cases.split(Regex=r"\p{L}+|\p{N}.|[\p{P}\p{S}]")}),
        ("@a", {"pre_tokenizer": cases.step("Digits", individual_digits=True)}),
        ("@<W>.", {"added": [cases.token("<W>", "single_word", "lstrip")]}),
    ],
    ids=["tekken", "llama3", "oniguruma", "digits", "added"],
)
def test_every_character_is_cut_alike(context, steps):
    folder, texts = one_token_a_word(**steps), assigned_planes(context)
    cases.assert_answers(folder, texts, Oracle(folder).encode(texts))


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_every_character_is_normalized_alike(form):
    case = cases.of_bytes(normalizer=cases.step(form))
    folder = cases.write_folder("form", case, small_models())
    texts = assigned_planes("가@a\u0345@\u0334")
    texts += [unicodedata.normalize("NFD", text) for text in assigned_planes("@")]
    normalize = Oracle(folder).backend.normalizer.normalize_str
    cases.assert_answers(folder, texts, [{"text": normalize(text)} for text in texts])


@pytest.mark.parametrize("model_type", ["qwen3_5", "qwen3_5_moe_text", "glm4_moe", "minimax_m2"])
def test_some_families_overrule_the_class_that_their_files_name(model_type):
    folder = changed_copy("smollm2", cases.configured("qwen3", "Qwen2Tokenizer"))
    texts = varied_text.strings(2000, seed=4)
    as_named = Oracle(folder).encode(texts)
    edit_json(folder / "config.json", model_type=model_type)
    expected = Oracle(folder).encode(texts)
    assert expected != as_named, "the texts must tell the two classes apart"
    cases.assert_answers(folder, texts, expected)
