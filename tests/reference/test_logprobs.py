"""Every stored value at every position, against Transformers in float32 as it runs here."""

from functools import cache

import pytest
import torch
import transformers

from support import hybrids, oracle
from support.accuracy import TOLERANCE, Expected, assert_accurate
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import TEACHER, llmbatch, read_rows, write_jsonl
from support.variants import VARIANTS, make_config

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FABLE = (
    "The lighthouse keeper counted 1,204 steps each night, and each night she got a different "
    "number. «C'est la marée», said her neighbour; the tide, he meant, was moving the stairs. "
    "So she chalked every tenth one, wrote down the moon's phase, and by spring she had a table "
    "that foretold the count to within three steps. 🌊\n\n    total = sum(steps) / len(nights)\n"
)


def expect(model, tokens, first):
    logprobs = oracle.distributions(model, tokens, first).numpy()
    ties = oracle.near_ties(model, tokens, first)
    return Expected.from_distributions(tokens, logprobs, near_ties=ties)


def greatest_error(folder, records, expected, shards, *options):
    llmbatch(
        *("--model", folder, "--device=cpu", "--threads=1", f"--tp={shards}", "--store=float32"),
        *("--temperature=0", "--overwrite", *options, write_jsonl("in.jsonl", records)),
        ranks=shards,
    )
    rows = read_rows("in.logprobs")
    return max(assert_accurate(*pair) for pair in zip(rows, expected, strict=True))


@pytest.mark.parametrize("name", [name for name in VARIANTS if not VARIANTS[name].scheme])
def test_checkpoints_that_transformers_saved(name):
    variant = VARIANTS[name]
    model = oracle.load(write_checkpoint("made", name, seed=1), getattr(torch, variant.dtype))
    size = "100KB" if variant.files > 1 else "1GB"
    model.save_pretrained("saved", max_shard_size=size, save_original_format=not variant.fused)
    transformers.AutoTokenizer.from_pretrained("made").save_pretrained("saved")

    model = oracle.load("saved")
    config = model.config.get_text_config()
    has_longrope = config.rope_parameters.get("rope_type") == "longrope"
    longest = random_tokens(
        config.original_max_position_embeddings if has_longrope else config.max_position_embeddings
    )
    prompt = random_tokens(60, 2)
    records = [{"input_ids": longest}, {"prompt_token_ids": prompt, "max_tokens": 20}]
    generated = oracle.greedy(model, prompt, 20)
    expected = [expect(model, longest, 1), expect(model, generated, len(prompt))]
    for shards, stored in [(1, "all"), (2, "64"), (4, "8")]:
        options = [f"--logprobs={stored}", "--ignore-eos", "--max-num-batched-tokens=300"]
        error = greatest_error("saved", records, expected, shards, *options)
        print(f"greatest error: {error:.1e}")


@pytest.mark.parametrize(
    ("variant", "shards"), [("qwen3.5", 1), ("qwen3.5-moe", 2), ("fp8-qwen3-next", 2)]
)
def test_a_recurrent_state_stays_accurate_over_16384_tokens(variant, shards):
    settings = hybrids.long_row_settings(16384) | {"num_attention_heads": shards}
    folder = write_checkpoint("model", variant, **settings)
    scheme = VARIANTS[variant].scheme
    model = oracle.load(oracle.widened(folder, "widened", scheme) if scheme else folder)
    tokens = random_tokens(16384)
    expected = [expect(model, tokens, 1)]
    error = greatest_error(folder, [{"input_ids": tokens}], expected, shards)
    print(f"greatest error: {error:.1e}")


def test_fp8_blocks_as_transformers_itself_widens_them():
    tokens = random_tokens(100)
    expected = [expect(oracle.load(write_checkpoint("model", "fp8-blocks")), tokens, 1)]
    print(f"greatest error: {greatest_error('model', [{'input_ids': tokens}], expected, 2):.1e}")


@pytest.mark.parametrize("scheme", ["modelopt-channels", "modelopt-blocks", "fbgemm"])
def test_the_rarer_fp8_schemes(scheme):
    made = write_checkpoint("model", "llama3", head_size=48, scheme=scheme, intermediate_size=300)
    tokens = random_tokens(100)
    expected = [expect(oracle.load(oracle.widened(made, "widened", scheme)), tokens, 1)]
    greatest_error(made, [{"input_ids": tokens}], expected, 2)


def test_the_tiny_checkpoints_would_show_a_setting_ignored():
    def logprobs(name, **settings):
        model = oracle.load(write_checkpoint(name, name, **settings))
        return oracle.distributions(model, random_tokens(210))

    def rope(name, **changes):
        config = make_config(name)
        key = "rope_scaling" if "rope_scaling" in config else "rope_parameters"
        return name, {key: config[key] | changes}

    for name, settings in [
        ("llama2", {"rms_norm_eps": 1e-5}),
        ("qwen3", {"rope_theta": 5e5}),
        ("mistral", {"sliding_window": 71}),
        ("qwen2", {"use_sliding_window": True}),
        ("qwen2-window", {"max_window_layers": 2}),
        ("qwen2-layer-types", {"layer_types": ["full_attention", "sliding_attention"]}),
        rope("llama3", low_freq_factor=0.5),
        rope("llama3", high_freq_factor=5.0),
        rope("llama-linear", factor=3.1),
        rope("llama-yarn", beta_fast=32.0),
        rope("llama-yarn", beta_slow=1.0),
        rope("llama-yarn", truncate=True),
        rope("llama-yarn", mscale_all_dim=None),
        rope("qwen3-yarn", attention_factor=None),
        ("qwen3-moe", {"norm_topk_prob": False}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": 30.0}),
        ("gemma2", {"query_pre_attn_scalar": 16}),
        ("gemma2", {"hidden_activation": "silu"}),
        ("gemma3", {"rope_local_base_freq": 1e4}),
        ("gemma3", {"sliding_window_pattern": 2}),
        rope("gemma3", factor=1.0),
    ]:
        change = (logprobs(name) - logprobs(name, **settings)).abs().max()
        assert change > 50 * TOLERANCE, (name, settings)


@cache
def text_job(name):
    """Records of text, and what Transformers makes of them from its own tokens."""
    model, tokenizer = oracle.load(name), transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of Japan?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = oracle.greedy(model, prompt, 12, stop=[tokenizer.eos_token_id])
    records = [{"text": FABLE}, {"messages": chat, "max_tokens": 12}]
    return records, [expect(model, tokenizer.encode(FABLE), 1), expect(model, answer, len(prompt))]


@pytest.mark.parametrize("shards", [1, 2, 4])
def test_the_bundled_teacher_from_text(shards):
    print(f"greatest error: {greatest_error(TEACHER, *text_job(TEACHER), shards):.1e}")


@pytest.mark.parametrize("stored", ["64", "all"])
@pytest.mark.parametrize("shards", [1, 2, 4])
def test_a_real_model_from_text(shards, stored):
    """llmbatch finds it by name in the cache that Transformers filled."""
    error = greatest_error(REAL_MODEL, *text_job(REAL_MODEL), shards, f"--logprobs={stored}")
    print(f"greatest error: {error:.1e}")
