"""Puts a text model inside a multimodal one, as Gemma, Qwen and Mistral 3 are published."""

from typing import NamedTuple

import numpy as np


class Wrapper(NamedTuple):
    model_type: str
    architecture: str
    vision: dict | None  # as small as Transformers builds it
    body: str = "model.language_model."
    head: str = "lm_head."
    unused: str = "model.visual.merger.norm.weight"


_QWEN = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2}
_QWEN |= {"out_hidden_size": 8, "num_position_embeddings": 4, "deepstack_visual_indexes": []}
_PIXTRAL = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "head_dim": 8}
_PIXTRAL |= {"num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
_MISTRAL3 = Wrapper(
    "mistral3",
    "Mistral3ForConditionalGeneration",
    _PIXTRAL,
    "language_model.model.",
    "language_model.lm_head.",
    "vision_tower.ln_pre.weight",
)
_EMBEDDER = "model.embed_vision.embedding_projection.weight"
WRAPPERS = {
    "gemma4_text": Wrapper("gemma4", "Gemma4ForConditionalGeneration", None, unused=_EMBEDDER),
    "gemma4_unified_text": Wrapper(
        "gemma4_unified", "Gemma4UnifiedForConditionalGeneration", None, unused=_EMBEDDER
    ),
    "qwen3": Wrapper("qwen3_vl", "Qwen3VLForConditionalGeneration", _QWEN),
    "qwen3_moe": Wrapper("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", _QWEN),
    "mistral": _MISTRAL3,
    "ministral3": _MISTRAL3,
}
# Transformers' defaults, which a multimodal Gemma 3's config.json leaves out.
GEMMA3_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rms_norm_eps": 1e-6,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}
# Where Transformers keeps what text does not need.
TOWERS = ("vision_tower", "multi_modal_projector", "visual", "embed_vision")


def _as_gemma3(config, tensors):
    outer = {key: config[key] for key in ("torch_dtype", "eos_token_id")}
    left_out = {"architectures", *outer, *GEMMA3_DEFAULTS}
    vision = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_attention_heads": 1,
        "num_hidden_layers": 1,
    }
    outer |= {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {key: value for key, value in config.items() if key not in left_out},
        "vision_config": vision,
    }
    renamed = {f"language_model.{name}": values for name, values in tensors.items()}
    return outer, renamed | {"multi_modal_projector.mm_soft_emb_norm.weight": np.ones(8)}


def _as_qwen3_5(config, tensors):
    """It has an MTP layer too."""
    outer = {
        "architectures": [config["architectures"][0].replace("CausalLM", "ConditionalGeneration")],
        "model_type": config["model_type"].removesuffix("_text"),
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": {key: value for key, value in config.items() if key != "architectures"},
    }
    renamed = {name.replace("model.", "model.language_model."): tensors[name] for name in tensors}
    unused = {"model.visual.merger.norm.weight": np.ones(8), "mtp.norm.weight": np.ones(8)}
    return outer, renamed | unused


def as_published(config, tensors):
    if config["model_type"] == "gemma3_text":
        return _as_gemma3(config, tensors)
    if config["model_type"].startswith("qwen3_5"):
        return _as_qwen3_5(config, tensors)
    wrapper = WRAPPERS[config["model_type"]]
    text = {key: value for key, value in config.items() if key != "architectures"}
    renamed = {wrapper.unused: np.ones(8)}
    for name, values in tensors.items():
        if wrapper.model_type == "qwen3_vl_moe" and values.ndim == 3:
            values = values.swapaxes(1, 2).copy()
        start, new_start = (
            ("model.", wrapper.body) if "model." in name else ("lm_head.", wrapper.head)
        )
        renamed[new_start + name.removeprefix(start)] = values
    if wrapper.vision is _QWEN:
        text["model_type"] = f"{wrapper.model_type}_text"
    outer = {
        "architectures": [wrapper.architecture],
        "model_type": wrapper.model_type,
        "tie_word_embeddings": config["tie_word_embeddings"],
        "text_config": text,
        "vision_config": wrapper.vision,
    }
    return outer, renamed
