"""Writes a variant of variants.py as a model's folder, and makes rows in its vocabulary."""

import json
from pathlib import Path

import numpy as np

from support import fp8, gpt_oss, mixtures, multimodal
from support.harness import TEACHER
from support.random_weights import make_tensors
from support.variants import EOS, VARIANTS, make_config

# Three special tokens, then the 256 bytes. The ids after them have no token.
FIRST_BYTE = EOS + 1
TOKEN_COUNT = FIRST_BYTE + 256
_ENCODINGS = {
    "float32": ("F32", lambda values: values.astype("<f4")),
    "float16": ("F16", lambda values: values.astype("<f2")),
    "bfloat16": ("BF16", lambda values: (values.astype("<f4").view("<u4") >> 16).astype("<u2")),
    "float8": ("F8_E4M3", np.asarray),
    "uint8": ("U8", lambda values: values.astype("u1")),
}


def write_safetensors(path, tensors, dtype):
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, tensor in tensors.items():
        own_dtype, values = tensor if isinstance(tensor, fp8.Stored) else (dtype, tensor)
        code, encode = _ENCODINGS[own_dtype]
        start = len(data)
        data += encode(values).tobytes()
        header[name] = {"dtype": code, "shape": values.shape, "data_offsets": [start, len(data)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def _write_weights(folder, tensors, dtype, files):
    if files == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return
    paths = [f"model-{n + 1:05}-of-{files:05}.safetensors" for n in range(files)]
    homes = {name: paths[index % files] for index, name in enumerate(tensors)}
    for path in paths:
        write_safetensors(folder / path, {n: tensors[n] for n in homes if homes[n] == path}, dtype)
    index = {"metadata": {}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder):
    """The bundled teacher's, chat template included, less its merges: a token is a byte."""
    tokenizer = json.loads((TEACHER / "tokenizer.json").read_bytes())
    vocab = {text: id for text, id in tokenizer["model"]["vocab"].items() if id < TOKEN_COUNT}
    tokenizer["model"] |= {"vocab": vocab, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_bytes((TEACHER / name).read_bytes())


def write_checkpoint(
    folder, name="llama3", *, head_size=16, seed=0, edit=None, scheme=None, **settings
):
    """Writes one of VARIANTS as a Hugging Face folder, and returns the folder.

    `settings` replace members of config.json, and `scheme` the variant's. `edit` may change the
    dict of tensors in place.
    """
    folder, variant = Path(folder), VARIANTS[name]
    folder.mkdir(parents=True, exist_ok=True)
    config = make_config(name, head_size) | settings
    tensors = make_tensors(config, seed, variant.fused)
    if variant.multimodal:
        config, tensors = multimodal.as_published(config, tensors)
    if scheme := fp8.SCHEMES.get(scheme or variant.scheme):
        fp8.quantize(tensors, scheme)
        if scheme.file == "config.json":
            config = {"quantization_config": scheme.declaration} | config
        else:
            (folder / scheme.file).write_text(json.dumps(scheme.declaration))
    if variant.family == "gpt_oss" and config.get("quantization_config"):
        gpt_oss.pack(tensors)
    mixtures.store_correction_biases(tensors)
    if edit:
        edit(tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, tensors, variant.dtype, variant.files)
    _write_tokenizer(folder)
    return folder


def random_tokens(count, seed=0, limit=TOKEN_COUNT):
    """Token ids below `limit`, none of them special."""
    return np.random.RandomState(seed).randint(FIRST_BYTE, limit, count).tolist()


def rows_with_shared_prefixes():
    """Records of both tasks whose common starts end before, at and after a cache block's edge."""
    stem, records = random_tokens(200), []
    for shared in (63, 64, 65, 127, 128, 129):
        tokens = stem[:shared] + random_tokens(9, seed=shared)
        records += [
            {"prompt_token_ids": tokens, "max_tokens": 2 + shared % 7, "n": 2},
            {"prompt_token_ids": stem[:shared], "max_tokens": 3, "top_p": 0.8},
            {"input_ids": tokens, "labels": [-100] * shared + tokens[shared:]},
        ]
    return [*records, {"input_ids": stem}, {"prompt_token_ids": stem[:1], "max_tokens": 4}]
