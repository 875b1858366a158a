"""The tokenizer against recorded answers of AutoTokenizer, its properties, and its refusals."""

import json
import unicodedata
from itertools import pairwise
from pathlib import Path

import pytest

from support import chats, varied_text
from support import tokenizer_cases as cases
from support.tokenizer_cases import byte_level, of_bytes, of_pieces, sequence, split, step

EXPECTED = cases.read_expected()


def folder_of(case):
    return cases.write_folder("model", case, EXPECTED["models"])


def sources(answer):
    return list(zip(answer["offsets"][::2], answer["offsets"][1::2], strict=True))


@pytest.mark.parametrize("name", cases.CASES)
def test_answers_equal_transformers(name):
    answers, texts = EXPECTED["answers"][name], EXPECTED["texts"]
    id_lists = [answer["ids"] for answer in answers[len(texts) :]]
    cases.assert_answers(folder_of(cases.CASES[name]), texts + id_lists, answers)


@pytest.mark.parametrize("name", ["gpt2", "smollm2", "llama3", "tekken", "llama2"])
def test_text_survives_a_round_trip(name):
    texts = [text.replace("▁", "_") for text in varied_text.strings(1000, seed=6)]
    cases.assert_answers(folder_of(cases.CASES[name]), texts, [{"plain": text} for text in texts])


@pytest.mark.parametrize(
    "name", ["tekken", "qwen2", "NFKD", "added-bytes", "added-pieces", "spaces-joined"]
)
def test_sources_tile_the_text(name):
    texts = varied_text.strings(1000, seed=7, tokens=cases.TOKENS)
    for text, answer in zip(texts, cases.probe(folder_of(cases.CASES[name]), texts), strict=True):
        ranges = [(0, 0), *sources(answer), (len(text), len(text))]
        for (start, end), (next_start, next_end) in pairwise(ranges):
            assert start <= next_start <= end <= next_end, ascii(text)


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_tokens_up_to_a_cut_spell_the_text_up_to_its_source(form):
    folder = folder_of(of_bytes(last=byte_level(use_regex=True), normalizer=step(form)))
    # These characters have been in Unicode for long, so Python normalises them alike.
    old = unicodedata.ucd_3_2_0.category
    texts = [
        "".join(c for c in text if old(c) != "Cn") for text in varied_text.strings(300, seed=8)
    ]
    heads, expected = [], []
    for text, answer in zip(texts, cases.probe(folder, texts), strict=True):
        for count, ((_, end), (start, _)) in enumerate(pairwise(sources(answer)), 1):
            if end == start:
                heads.append(answer["ids"][:count])
                expected.append({"text": unicodedata.normalize(form, text[:end])})
    cases.assert_answers(folder, heads, expected)


@pytest.mark.parametrize("name", cases.PATTERNS)
def test_patterns_matched_by_hand_cut_as_oniguruma_does(name):
    texts = varied_text.strings(2000, seed=9)
    pattern = cases.PATTERNS[name]
    by_oniguruma = cases.probe(folder_of(of_bytes(split(Regex=f"(?:{pattern})"))), texts)
    cases.assert_answers(folder_of(of_bytes(split(Regex=pattern))), texts, by_oniguruma)


def test_files_as_editors_save_them_give_the_same_answers():
    folder = folder_of(cases.CASES["llama3"])
    path = folder / "tokenizer.json"
    escaped = json.dumps(json.loads(path.read_bytes()), indent="\t", sort_keys=True)
    path.write_bytes(b"\xef\xbb\xbf" + escaped.replace("\n", "\r\n").encode())
    texts = EXPECTED["texts"]
    cases.assert_answers(folder, texts, EXPECTED["answers"]["llama3"][: len(texts)])


def test_byte_level_tokenizer_that_names_llamas_class_is_taken_as_it_is():
    case = cases.CASES["llama3"]
    case = case | {"files": case["files"] | cases.configured("llama", "LlamaTokenizerFast")}
    texts = EXPECTED["texts"]
    cases.assert_answers(folder_of(case), texts, EXPECTED["answers"]["llama3"][: len(texts)])


def test_steps_that_multiply_the_text_fail_it():
    doubling = sequence("normalizers", *[cases.replace("aa", String="a")] * 25)
    answers = cases.probe(folder_of(of_bytes(normalizer=doubling)), ["a", "b"])
    assert "many times longer" in answers[0]["error"]
    assert answers[1]["text"] == "b"


REFUSALS = {
    "normalizer: Lowercase: this step is not": of_bytes(normalizer=step("Lowercase")),
    "Precompiled: this step is not": of_pieces(
        normalizer=sequence("normalizers", step("NFC"), step("Precompiled"))
    ),
    "pre_tokenizer: Whitespace: this step is not": of_bytes(step("Whitespace")),
    "Digits: a step after ByteLevel": of_bytes(byte_level(), last=step("Digits")),
    'Digits: the option "roman"': of_bytes(step("Digits", roman=True)),
    'Split: the behavior "Odd"': of_bytes(split("Odd", String=" ")),
    "Split: the pattern is not valid": of_bytes(split(Regex="(")),
    '"invert" must be true or false': of_bytes(split(invert="yes", String=" ")),
    'the prepend_scheme "last"': of_pieces(pre_tokenizer=cases.metaspace("last", True)),
    "too many steps": of_bytes(*[step("Digits")] * 40),
    'model: the type "Unigram"': of_pieces(model={"type": "Unigram"}),
    'the option "dropout"': of_bytes(model={"dropout": 0.1}),
    'the option "end_of_word_suffix"': of_bytes(model={"end_of_word_suffix": "</w>"}),
    'the unk_token "<what>"': of_pieces(model={"byte_fallback": False, "unk_token": "<what>"}),
    'the token "b" must come once': of_bytes(model={"vocab": {"a": 0, "b": 0}}),
    'the token "c" must come once': of_bytes(model={"vocab": {"c": 10**30}}),
    'merge 1, of "q" and "Q"': of_bytes(model={"merges": ["q Q"]}),
    "merge 1 is not a pair": of_bytes(model={"merges": [["a", "b", "c"]]}),
    '"merges" must be a list': of_bytes(model={"merges": None}),
    "post_processor: RobertaProcessing: this": of_bytes(post_processor=step("RobertaProcessing")),
    "must hold the Sequence A once": of_bytes(post_processor=cases.template("<s>")),
    "decoder: WordPiece: this step is not": of_bytes(decoder=step("WordPiece")),
    "Strip: this step is not supported at this place": of_bytes(decoder=step("Strip")),
    'added token: "x": the option "glued"': of_bytes(added=[{"content": "x", "glued": True}]),
    'tokenizer_class "OwnTokenizer"': of_bytes(files=cases.configured("llama", "OwnTokenizer")),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_we_lack_is_refused_by_name(message):
    assert message in cases.run_probe(folder_of(REFUSALS[message]), [], status=2).stderr


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json", "tekken.json"])
def test_other_formats_get_the_way_out(tmp_path, name):
    (tmp_path / name).touch()
    said = cases.run_probe(tmp_path, [], status=2).stderr
    assert f"has {name} but no tokenizer.json" in said
    assert ("convert_tekken_tokenizer" if "tekken" in name else "AutoTokenizer") in said


def test_cut_file_is_refused_with_its_line():
    path = folder_of(cases.CASES["gpt2"]) / "tokenizer.json"
    path.write_bytes(path.read_bytes()[:-500])
    said = cases.run_probe(path.parent, [], status=2).stderr
    assert "tokenizer.json, line 1: not valid JSON" in said


def test_a_template_loads_beside_every_tokenizer():
    """It reads some of the same files, for the special tokens. Some vocabularies have a NUL."""
    assert any("\0" in model["vocab"] for model in EXPECTED["models"].values())
    Path("template.jinja").write_text("{{ messages[0].content }}")
    requests = []
    for name, case in cases.CASES.items():
        folder = cases.write_folder(name, case, EXPECTED["models"])
        requests.append({"model": str(folder), "override": "template.jinja"})
    assert [reply for reply in chats.probe(requests) if "error" in reply] == []
