"""Small tokenizers of every kind and option, and the means to run and check ours.

A case is the files of a folder. They lack the vocabulary and the merges, which come from one of two
trained models: "bytes" is byte-level, and "pieces" is of the SentencePiece kind.
"""

import gzip
import json
from pathlib import Path

from support import harness

EXPECTED = harness.ROOT / "tests/e2e/expected/tokenizers.json.gz"

_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_HEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_LEAD, _UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "llama3": _HEAD + r"\p{N}{1,3}" + _TAIL,
    "qwen2": _HEAD + r"\p{N}" + _TAIL,
    "tekken": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    + _TAIL.replace(r"[\r\n]*", r"[\r\n/]*"),
}
# What texts should contain, for the cases' added tokens.
TOKENS = ["<s>", "</s>", "<unk>", "<L>", "<R>", "<LR>", "<s>x", "word", "é x", "<|endoftext|>"]
TOKENS += ["<bos>", "<mask>", "<pad>", "<new>", "<more>"]


def step(kind, **options):
    return {"type": kind, **options}


def sequence(key, *steps):
    return step("Sequence", **{key: list(steps)})


def split(behavior="Isolated", invert=False, **pattern):
    return step("Split", pattern=pattern, behavior=behavior, invert=invert)


def byte_level(add_prefix_space=False, use_regex=False):
    options = {"add_prefix_space": add_prefix_space, "use_regex": use_regex}
    return step("ByteLevel", trim_offsets=False, **options)


def metaspace(scheme, splits):
    return step("Metaspace", replacement="▁", prepend_scheme=scheme, split=splits)


def replace(content, **pattern):
    return step("Replace", pattern=pattern, content=content)


def token(content, *options):
    names = ("special", "normalized", "single_word", "lstrip", "rstrip")
    return {"content": content} | {name: name in options for name in names}


def template(*names):
    ids = {"<s>": 1, "</s>": 2}
    items = [{"SpecialToken" if n in ids else "Sequence": {"id": n, "type_id": 0}} for n in names]
    special = {name: {"id": name, "ids": [ids[name]], "tokens": [name]} for name in ids}
    return step("TemplateProcessing", single=items, pair=items, special_tokens=special)


SPECIAL = [token(content, "special") for content in ("<unk>", "<s>", "</s>")]
WITH_OPTIONS = [
    *SPECIAL,
    token("<L>", "lstrip", "special"),
    token("<R>", "rstrip"),
    token("<LR>", "lstrip", "rstrip", "normalized"),
    token("<s>x"),
    token("word", "single_word"),
    token("e\u0301 x", "normalized"),
    token("\n\n"),
]


def _case(model, added, model_options, steps):
    files = steps.pop("files", {})
    numbered = [{"id": 10_000 + i, **item} for i, item in enumerate(added)]
    root = {"version": "1.0", "added_tokens": numbered, "model": step("BPE", **model_options)}
    return {"model": model, "files": {"tokenizer.json": root | steps, **files}}


def of_bytes(*splits, last=None, added=SPECIAL, model=None, **steps):
    usual = {
        "pre_tokenizer": sequence("pretokenizers", *splits, last or byte_level()),
        "decoder": byte_level(),
    }
    return _case("bytes", added, model or {}, usual | steps)


def of_pieces(added=SPECIAL, model=None, **steps):
    strip = step("Strip", content=" ", start=1, stop=0)
    usual = {
        "normalizer": sequence(
            "normalizers", step("Prepend", prepend="▁"), replace("▁", String=" ")
        ),
        "post_processor": template("<s>", "A"),
        "decoder": sequence(
            "decoders", replace(" ", String="▁"), step("ByteFallback"), step("Fuse"), strip
        ),
    }
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True} | (model or {})
    return _case("pieces", added, options, usual | steps)


def configured(model_type, tokenizer_class=None, **config):
    config |= {"tokenizer_class": tokenizer_class} if tokenizer_class else {}
    return {"config.json": {"model_type": model_type}, "tokenizer_config.json": config}


def by_id(*tokens):
    return {str(10_000 + i): item for i, item in enumerate(tokens)}


_GPT2 = byte_level(use_regex=True)
_CUT = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
_PAD = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
_PAD |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<unk>"}
_BEHAVIORS = ("Isolated", "Removed", "MergedWithPrevious", "MergedWithNext", "Contiguous")

# tokenizer.json alone.
CASES = {
    "gpt2": of_bytes(last=_GPT2, post_processor=byte_level()),
    "prefix-space": of_bytes(last=byte_level(True, True)),
    "smollm2": of_bytes(step("Digits", individual_digits=True), last=_GPT2),
    "digit-runs": of_bytes(step("Digits", individual_digits=False), last=byte_level(True)),
    "llama3": of_bytes(
        split(Regex=PATTERNS["llama3"]),
        model={"ignore_merges": True},
        post_processor=sequence("processors", byte_level(), template("<s>", "A")),
    ),
    "qwen2": of_bytes(split(Regex=PATTERNS["qwen2"]), normalizer=step("NFC")),
    "tekken": of_bytes(
        split(Regex=PATTERNS["tekken"]), post_processor=template("<s>", "A", "</s>")
    ),
    "other-patterns": of_bytes(
        split(Regex=r"\p{N}{1,3}"), split(Regex=r"\p{Han}+| ?[\p{P}\p{S}]+")
    ),
    "empty-matches": of_bytes(split("MergedWithNext", Regex=r"\d*|(?=e)")),
    "cut-and-padded": of_bytes(last=_GPT2, truncation=_CUT, padding=_PAD),
    "added-bytes": of_bytes(last=_GPT2, added=WITH_OPTIONS, normalizer=step("NFC")),
    "added-pieces": of_pieces(added=WITH_OPTIONS),
    "llama2": of_pieces(),
    "gemma": of_pieces(
        normalizer=replace("▁", String=" "), pre_tokenizer=split("MergedWithPrevious", String=" ")
    ),
    "fused-unknown": of_pieces(model={"byte_fallback": False}),
    "each-unknown": of_pieces(model={"byte_fallback": False, "fuse_unk": False}),
    "no-unknown": of_pieces(model={"byte_fallback": False, "unk_token": None}),
    "whole-pieces": of_pieces(model={"ignore_merges": True}),
    "no-decoder": of_pieces(decoder=None),
    "spaces-joined": of_pieces(
        normalizer=replace(" ", Regex=r"\s{2,}"), pre_tokenizer=metaspace("first", True)
    ),
}
CASES |= {form: of_bytes(last=_GPT2, normalizer=step(form)) for form in ("NFD", "NFKC", "NFKD")}
CASES |= {
    f"{behavior}-{invert}": of_bytes(split(behavior, invert, Regex=r"[\se]"), last=byte_level(True))
    for behavior in _BEHAVIORS
    for invert in (False, True)
}
CASES |= {
    f"metaspace-{scheme}-{splits}": of_pieces(
        normalizer=None, pre_tokenizer=metaspace(scheme, splits), decoder=metaspace(scheme, splits)
    )
    for scheme in ("always", "first", "never")
    for splits in (False, True)
}
# What Transformers changes on top.
CASES |= {
    "llama-class": of_pieces(files=configured("llama", "LlamaTokenizerFast", add_eos_token=True)),
    "llama-legacy": of_pieces(files=configured("llama", "LlamaTokenizer", legacy=True)),
    "llama-no-space": of_pieces(
        files=configured("llama", "LlamaTokenizer", add_prefix_space=False, add_bos_token=False)
    ),
    "llama-no-template": of_pieces(
        post_processor=None, files=configured("llama", "LlamaTokenizer", add_bos_token=True)
    ),
    "llama-no-class": of_pieces(files=configured("llama")),
    "mistral-ignores-class": of_pieces(files=configured("mistral", "LlamaTokenizer", legacy=False)),
    "granite-ignores-class": of_bytes(
        split(Regex=PATTERNS["llama3"]), files=configured("granite", "GPT2Tokenizer")
    ),
    "phi4-ignores-class": of_bytes(
        split(Regex=PATTERNS["llama3"]), files=configured("phi3", "GPT2Tokenizer")
    ),
    "gemma-class": of_pieces(files=configured("gemma2")),
    "gpt2-class": of_bytes(files=configured("llama", "GPT2Tokenizer", add_prefix_space=True)),
    "qwen2-overrules": of_bytes(last=_GPT2, files=configured("qwen2", "LlamaTokenizerFast")),
    "qwen3-obeys": of_bytes(last=_GPT2, files=configured("qwen3", "PreTrainedTokenizerFast")),
    "qwen3-resets-options": of_bytes(
        added=WITH_OPTIONS, files=configured("qwen3", additional_special_tokens=["<L>", "<R>"])
    ),
    "config-adds-tokens": of_bytes(
        last=_GPT2,
        added=WITH_OPTIONS,
        files=configured(
            "llama",
            "PreTrainedTokenizerFast",
            added_tokens_decoder=by_id(token("<new>", "lstrip"), token("<R>"), token("word")),
            eos_token="<new>",
            pad_token={"__type": "AddedToken", **token("<pad>", "rstrip")},
            image_token="<mask>",
            extra_special_tokens=["<more>"],
        ),
    ),
    "config-replaces-tokens": of_pieces(
        added=WITH_OPTIONS,
        files=configured("llama", "LlamaTokenizer", added_tokens_decoder=by_id(token("<R>"))),
    ),
    "old-token-files": of_pieces(
        files=configured("llama", "LlamaTokenizer", pad_token="<mask>")
        | {
            "special_tokens_map.json": {
                "pad_token": token("<pad>", "lstrip"),
                "additional_special_tokens": ["<more>"],
            },
            "added_tokens.json": {"<new>": 20_001, "<pad>": 20_000},
        }
    ),
    "special-tokens-split": of_bytes(
        last=_GPT2, added=WITH_OPTIONS, files=configured("llama", split_special_tokens=True)
    ),
}


def read_expected():
    return json.loads(gzip.decompress(EXPECTED.read_bytes()))


def write_folder(folder, case, models):
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    for name, content in case["files"].items():
        if name == "tokenizer.json":
            content = content | {"model": models[case["model"]] | content["model"]}
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
    return folder


def run_probe(folder, requests, status=0):
    path = harness.write_jsonl("requests.jsonl", requests)
    return harness.run([harness.tool("tokenizer_probe"), folder, path], status=status)


def probe(folder, requests):
    """Our answer to each text or list of ids; see tests/support/tools/tokenizer_probe.c."""
    return [json.loads(line) for line in run_probe(folder, requests).stdout.split("\n")[:-1]]


def assert_answers(folder, requests, expected):
    """Compares what each expected answer has."""
    assert requests
    for request, ours, theirs in zip(requests, probe(folder, requests), expected, strict=True):
        if ours | theirs != ours:
            wrong = {key: (ours.get(key), v) for key, v in theirs.items() if ours.get(key) != v}
            raise AssertionError(f"for {request!a}, (ours, theirs) are {wrong!a}")
