"""Tiny checkpoints of each family and feature, made from a seed with NumPy alone.

The weights are large enough that attention is sharp and every setting moves the logprobs. After a
change here, run tests/e2e/make_expected_logprobs.py.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness import TEACHER

# Three special tokens, then the 256 bytes. The ids after them have no token.
EOS, FIRST_BYTE, TOKEN_COUNT = 2, 3, 259
ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


@dataclass(frozen=True)
class Variant:
    family: str
    settings: dict  # what sets it apart in config.json
    heads: int = 4
    kv_heads: int = 2
    dtype: str = "bfloat16"
    files: int = 1


def _old_rope(theta, **scaling):
    return {"rope_theta": theta, "rope_scaling": scaling or None}


def _new_rope(theta, **scaling):
    return {"rope_parameters": {"rope_theta": theta, "rope_type": "default"} | scaling}


_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
_YARN_RAMP = {"rope_type": "yarn", "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
_TIED = {"tie_word_embeddings": True}
_WINDOW = {"use_sliding_window": True, "sliding_window": 37}

VARIANTS = {
    "llama2": Variant("llama", {"rms_norm_eps": 0.01}, kv_heads=4, dtype="float16"),
    "llama3": Variant("llama", _old_rope(5e5, **_LLAMA3) | _TIED),
    "llama3-new-spelling": Variant("llama", _new_rope(5e5, **_LLAMA3) | _TIED, files=3),
    "llama-biases": Variant(
        "llama", {"attention_bias": True, "mlp_bias": True}, kv_heads=1, dtype="float32"
    ),
    "llama-linear": Variant("llama", _old_rope(1e3, type="linear", factor=3.0), 9, 3),
    "llama-yarn": Variant(
        "llama", _new_rope(2e3, **_YARN, **_YARN_RAMP, mscale=2.0, mscale_all_dim=0.5), 5, 5
    ),
    "mistral": Variant("mistral", {"sliding_window": 70} | _old_rope(1e6), 8, 2, files=2),
    "mistral-no-window": Variant("mistral", {"sliding_window": None} | _new_rope(1e3)),
    "qwen2": Variant("qwen2", {"sliding_window": 37, "max_window_layers": 0} | _TIED, 14, 2),
    "qwen2-window": Variant("qwen2", _WINDOW | {"max_window_layers": 1}, 6, 2, dtype="float16"),
    "qwen2-layer-types": Variant(
        "qwen2", _WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
    ),
    "qwen2-yarn": Variant("qwen2", _old_rope(1e3, type="yarn", **_YARN), 7, 1),
    "qwen3": Variant("qwen3", _old_rope(1e6) | _TIED, 8, 4),
    "qwen3-yarn": Variant(
        "qwen3",
        _new_rope(1e3, rope_type="yarn", attention_factor=1.3, **_YARN) | {"attention_bias": True},
        dtype="float32",
        files=4,
    ),
}


def make_config(name, head_size=16):
    """Neither the MLP nor the vocabulary divides evenly among shards."""
    variant = VARIANTS[name]
    config = {
        "architectures": [ARCHITECTURES[variant.family]],
        "model_type": variant.family,
        "dtype" if "rope_parameters" in variant.settings else "torch_dtype": variant.dtype,
        "vocab_size": 261,
        "hidden_size": variant.heads * head_size,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": variant.heads,
        "num_key_value_heads": variant.kv_heads,
        "hidden_act": "silu",
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    if variant.family == "qwen3":
        config |= {"head_dim": head_size, "hidden_size": 3 * head_size}
    return config | variant.settings


def _layer_shapes(config):
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
    qkv_bias = attention_bias or config["model_type"] == "qwen2"
    for name, shape, has_bias in [
        ("self_attn.q_proj", (queries, hidden), qkv_bias),
        ("self_attn.k_proj", (keys, hidden), qkv_bias),
        ("self_attn.v_proj", (keys, hidden), qkv_bias),
        ("self_attn.o_proj", (hidden, queries), attention_bias),
        ("mlp.gate_proj", (mlp, hidden), mlp_bias),
        ("mlp.up_proj", (mlp, hidden), mlp_bias),
        ("mlp.down_proj", (hidden, mlp), mlp_bias),
    ]:
        yield f"{name}.weight", shape
        if has_bias:
            yield f"{name}.bias", shape[:1]
    yield "input_layernorm.weight", (hidden,)
    yield "post_attention_layernorm.weight", (hidden,)
    if config["model_type"] == "qwen3":
        yield "self_attn.q_norm.weight", (head,)
        yield "self_attn.k_norm.weight", (head,)


def _shapes(config):
    table = (config["vocab_size"], config["hidden_size"])
    yield "model.embed_tokens.weight", table
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{n}", shape) for n, shape in _layer_shapes(config))
    yield "model.norm.weight", table[1:]
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", table


def _weight(name, shape, seed):
    # NumPy promises that RandomState's numbers never change, which its newer generators do not.
    noise = np.random.RandomState([seed, zlib.crc32(name.encode())]).standard_normal(shape)
    if name.endswith("norm.weight"):
        return 1 + 0.3 * noise
    if name.endswith("bias"):
        return 0.5 * noise
    gain = 1.2 if ".layers." in name else 2.5
    return gain / np.sqrt(shape[1]) * noise


def make_tensors(config, seed=0):
    return {name: _weight(name, shape, seed).astype(np.float32) for name, shape in _shapes(config)}


_ENCODINGS = {
    "float32": ("F32", lambda values: values.astype("<f4")),
    "float16": ("F16", lambda values: values.astype("<f2")),
    "bfloat16": ("BF16", lambda values: (values.astype("<f4").view("<u4") >> 16).astype("<u2")),
}


def write_safetensors(path, tensors, dtype):
    code, encode = _ENCODINGS[dtype]
    header, data = {"__metadata__": {"format": "pt"}}, bytearray()
    for name, values in tensors.items():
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


def write_checkpoint(folder, name="llama3", *, head_size=16, seed=0, edit=None, **settings):
    """Writes one of VARIANTS as a Hugging Face folder, and returns the folder.

    `settings` replace members of config.json. `edit` may change the dict of tensors in place.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = make_config(name, head_size) | settings
    tensors = make_tensors(config, seed)
    if edit:
        edit(tensors)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder, tensors, VARIANTS[name].dtype, VARIANTS[name].files)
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
