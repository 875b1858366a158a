"""`llmbatch plan`, on the shapes of published models and against real jobs."""

import json
import random
import re
import shutil
from pathlib import Path

import pytest

from support import fp8
from support.checkpoints import write_checkpoint
from support.harness import ROOT, llmbatch, part_paths, read_rows, run, write_jsonl
from support.small_jobs import gpus, mixed_records, on_mock_gpus

GIB = 1 << 30
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# The sizes above, the vocabulary, and the parameters that Transformers counts for such a model.
SHAPES = {
    "Llama-8B": ("llama", 4096, 14336, 32, 32, 8, 128256, 8_030_261_248),
    "Llama-70B": ("llama", 8192, 28672, 80, 64, 8, 128256, 70_553_706_496),
    "Llama-405B": ("llama", 16384, 53248, 126, 128, 8, 128256, 405_853_388_800),
    "Qwen1.5-1.8B": ("qwen2", 2048, 5504, 24, 16, 16, 151936, 1_836_828_672),
    "Qwen1.5-72B": ("qwen2", 8192, 24576, 80, 64, 64, 152064, 72_287_920_128),
    "Qwen2.5-72B": ("qwen2", 8192, 29568, 80, 64, 8, 152064, 72_706_203_648),
    "Qwen3-0.6B": ("qwen3", 1024, 3072, 28, 16, 8, 151936, 596_049_920),
    "Qwen3-32B": ("qwen3", 5120, 25600, 64, 64, 8, 151936, 32_762_123_264),
    "Qwen3-30B": ("qwen3_moe", 2048, 6144, 48, 32, 4, 151936, 30_532_122_624),
    "Qwen3-235B": ("qwen3_moe", 4096, 12288, 94, 64, 4, 151936, 235_093_634_560),
    "Qwen3.5-27B": ("qwen3_5_text", 5120, 17408, 64, 24, 4, 248320, 26_895_998_464),
    "Mixtral-8x7B": ("mixtral", 4096, 14336, 32, 32, 8, 32000, 46_702_792_704),
    "Mixtral-8x22B": ("mixtral", 6144, 16384, 56, 48, 8, 32768, 140_630_071_296),
    "DeepSeek-R1": ("deepseek_v3", 7168, 18432, 61, 128, 128, 129280, 671e9),
    "Gemma2-9B": ("gemma2", 3584, 14336, 42, 16, 8, 256000, 9_241_705_984),
    "Gemma3-27B": ("gemma3_text", 5376, 21504, 62, 32, 16, 262208, 27_009_346_304),
}
SETTINGS = {
    "Qwen3-0.6B": {"tie_word_embeddings": True},
    "Qwen3-30B": {"num_experts": 128, "moe_intermediate_size": 768},
    "Qwen3-235B": {"num_experts": 128, "moe_intermediate_size": 1536},
    "Qwen3.5-27B": {"head_dim": 256, "linear_num_value_heads": 48},
    "Mixtral-8x7B": {"num_local_experts": 8},
    "Mixtral-8x22B": {"num_local_experts": 8},
    "Gemma2-9B": {"head_dim": 256},
}
# Those of the parameters that are in the layers' matrices, routers apart.
ROUNDED = {"Llama-70B": 68_451_041_280, "Qwen3-32B": 31_205_621_760, "Qwen3-235B": 233_798_893_568}


def published_config(name):
    family, *sizes, vocabulary, _ = SHAPES[name]
    config = dict(zip(KEYS.split(), sizes, strict=True))
    config |= {"model_type": family, "vocab_size": vocabulary, "max_position_embeddings": 32768}
    return config | {"head_dim": 128} | SETTINGS.get(name, {})


def plan(name, *arguments, status=0, **settings):
    Path("config.json").write_text(json.dumps(published_config(name) | settings))
    write_jsonl("in.jsonl", [{"prompt_token_ids": [1] * 1024, "max_tokens": 1025}])
    result = llmbatch("plan", "--json", "--model", ".", "in.jsonl", *arguments, status=status)
    return result.stderr if status else json.loads(result.stdout)


@pytest.mark.parametrize(
    ("name", "gpus", "memory", "shards"),
    [
        ("Llama-8B", 16, 80, 1),
        ("Llama-8B", 4, 22, 2),
        ("Llama-70B", 16, 80, 4),
        ("Llama-70B", 8, 140, 2),
        ("Llama-405B", 32, 80, 16),
        ("Qwen1.5-1.8B", 4, 22, 1),
        ("Qwen1.5-72B", 8, 80, 8),
        ("Qwen2.5-72B", 8, 40, 8),
        ("Qwen3-0.6B", 8, 80, 1),
        ("Qwen3-32B", 8, 80, 2),
        ("Qwen3-30B", 8, 80, 1),
        ("Qwen3-235B", 8, 80, 8),
        ("Mixtral-8x7B", 8, 80, 2),
        ("Mixtral-8x22B", 8, 80, 4),
        ("Gemma2-9B", 8, 80, 1),
        ("Gemma3-27B", 8, 80, 2),
    ],
)
def test_each_gpu_is_filled_with_its_weights_and_cache(name, gpus, memory, shards):
    got = plan(name, "--gpus", gpus, "--gpu-memory", memory, "--tp", shards)
    config = published_config(name)
    assert (got["tensor_parallel_size"], got["replicas"]) == (shards, gpus // shards)
    assert got["weight_bytes"] * shards == pytest.approx(2 * SHAPES[name][-1], rel=0.012)
    used = got["weight_bytes"] + got["working_bytes"] + got["cache_bytes"]
    assert 0.85 * memory * GIB < used <= got["budget_bytes"] < 0.9 * memory * GIB
    assert got["rows_at_once"] == min(1024, got["cache_tokens"] // 2048)
    # Keys and values of two bytes, in blocks of 64 tokens, of which no row gets one.
    # Gemma 3's 52 local and 10 global layers are dealt into 16 block tables of four.
    tables, layers = (16, 4) if name == "Gemma3-27B" else (1, config["num_hidden_layers"])
    heads = layers * max(config["num_key_value_heads"] // shards, 1)
    blocks, remainder = divmod(got["cache_bytes"], 64 * heads * config["head_dim"] * 2 * 2)
    assert (remainder, got["cache_tokens"]) == (0, (blocks - 1) // tables * 64)
    assert got["gpu_obstacle"] is None


def answers(max_tokens, rows=20_000):
    return [{"prompt_token_ids": [1] * 256, "max_tokens": max_tokens, "n": 100}] * (rows // 100)


def plan_for(name, records, *arguments):
    """None if the layout is refused."""
    Path("config.json").write_text(json.dumps(published_config(name)))
    job = ["plan", "--json", "--model", ".", write_jsonl("in.jsonl", records), *arguments]
    return json.loads(llmbatch(*job, status=None).stdout or "null")


@pytest.mark.parametrize("batch", [[], ["--refill"]], ids=["static", "refill"])
@pytest.mark.parametrize(
    ("name", "records", "shards"),
    [
        ("Mixtral-8x22B", answers(2048), 8),
        ("Mixtral-8x22B", [{"input_ids": [1] * 1024}] * 400, 4),
        ("Qwen3-30B", answers(2048), 4),  # more shards would only repeat its four KV heads
        ("Llama-70B", answers(2048), 4),
        ("Llama-70B", answers(16384), 8),
        ("Llama-8B", answers(512), 1),
    ],
)
def test_the_layout_is_about_the_fastest_for_the_input(name, records, shards, batch):
    chosen = plan_for(name, records, "--gpus=16", *batch)
    assert chosen["tensor_parallel_size"] == shards
    others = [plan_for(name, records, "--gpus=16", "--tp", 2**n, *batch) for n in range(5)]
    least = min(other["estimated_seconds"] for other in others if other)
    assert chosen["estimated_seconds"] <= 1.05 * least + 10


@pytest.mark.parametrize("records", [answers(2048), answers(1)], ids=["generating", "prefill"])
def test_no_shards_span_nodes_where_stages_can(records):
    def size(name, *arguments):
        chosen = plan_for(name, records, "--max-model-len=4096", *arguments)
        return chosen["tensor_parallel_size"], chosen["pipeline_parallel_size"]

    shards, stages = size("Llama-405B", "--gpus=16")
    assert (shards <= 8, shards * stages) == (True, 16)
    assert size("Qwen3-32B", "--gpus=4", "--gpus-per-node=2", "--gpu-type=a10") == (2, 2)


@pytest.mark.parametrize(("gpus", "memory"), [(16, 80), (8, 140)], ids=["H100", "H200"])
def test_deepseek_r1_gets_stages_for_the_cache_that_its_shards_repeat(gpus, memory):
    def planned(*layout):
        cards = [f"--gpus={gpus}", f"--gpu-memory={memory}", "--quantization=fp8", "--refill"]
        return plan_for("DeepSeek-R1", answers(4000), *cards, *layout)

    chosen, shards_alone = planned(), planned(f"--tp={gpus}")
    assert chosen["tensor_parallel_size"] * chosen["pipeline_parallel_size"] == gpus
    assert chosen["cache_tokens"] > 1.5 * shards_alone["cache_tokens"]
    assert chosen["estimated_seconds"] < shards_alone["estimated_seconds"]
    # Each shard also has the routers, and the matrices that make the latents.
    assert 1 < shards_alone["weight_bytes"] * gpus / SHAPES["DeepSeek-R1"][-1] < 1.04
    assert shards_alone["cache_bytes"] == (shards_alone["cache_tokens"] + 64) * 61 * (512 + 64) * 2
    assert chosen["gpu_obstacle"] is None


def test_the_output_head_counts_when_stages_are_cut():
    """It is worth 2.4 layers, so the first of two stages gets 17 of the 32, and an attention."""
    embedding, attention, mlp = 128256 * 4096, 4096 * 10240, 3 * 4096 * 14336
    first_stage = embedding + 18 * attention + 17 * mlp
    assert plan("Llama-8B", "--pp=2")["weight_bytes"] == pytest.approx(2 * first_stage, rel=0.001)


def test_slow_links_and_short_jobs_get_fewer_shards():
    def shards(records, *arguments):
        return plan_for("Qwen3-30B", records, "--gpus=16", *arguments)["tensor_parallel_size"]

    assert shards(answers(2048), "--link-speed=20") < shards(answers(2048))
    assert shards(answers(16, rows=100)) == 1


def test_no_smaller_replica_is_chosen_that_a_row_could_outgrow():
    """On two GPUs it scores as fast as on four, with cache for fewer tokens than it allows."""
    job = "Llama-70B", [{"input_ids": [1] * 1024}] * 100, "--gpus=16"
    assert plan_for(*job)["tensor_parallel_size"] == 4
    assert plan_for(*job, "--max-model-len=2048")["tensor_parallel_size"] == 2


def test_a_window_is_read_only_as_far_as_it_goes():
    """One row decodes alone: each step reads the weights and the row's cache."""
    steps, token_bytes = 16384, 32 * 8 * 128 * 2 * 2
    rows = [{"prompt_token_ids": [1], "max_tokens": steps}]
    for window, mean_length in ((None, steps / 2), (1024, 1024 - 1024**2 / 2 / steps)):
        config = published_config("Llama-8B") | {"model_type": "mistral", "sliding_window": window}
        Path("config.json").write_text(json.dumps(config))
        result = llmbatch("plan", "--json", "--model", ".", write_jsonl("in.jsonl", rows))
        reads = steps * (2 * SHAPES["Llama-8B"][-1] + mean_length * token_bytes)
        seconds = json.loads(result.stdout)["estimated_seconds"]
        assert seconds == pytest.approx(reads / 2900e9, rel=0.002)


def test_a_recurrent_state_takes_memory_and_time_for_each_row():
    """Of 64 layers, 48 have a state of 144 MiB in all, and 16 a cache of 64 KiB a token."""
    state_bytes, token_bytes, steps = 144 << 20, 64 << 10, 1024
    rows = [{"prompt_token_ids": [1], "max_tokens": steps, "n": 32}]
    job = ["--gpus=1", f"--max-model-len={steps + 1}"]
    few, many = (plan_for("Qwen3.5-27B", rows, *job, f"--max-num-seqs={n}") for n in (2, 32))
    weight_bytes = 2 * SHAPES["Qwen3.5-27B"][-1]
    assert many["weight_bytes"] == pytest.approx(weight_bytes, rel=0.001)
    assert many["cache_bytes"] == (many["cache_tokens"] + 64) * token_bytes
    # Beside its matrices, a row has the convolution's last inputs and the deferred updates, in
    # whole blocks.
    slab_bytes = many["recurrent_state_tokens"] * token_bytes
    assert state_bytes < slab_bytes < 1.1 * state_bytes + 64 * token_bytes
    row_bytes = (many["cache_bytes"] - few["cache_bytes"]) / 30
    assert row_bytes == slab_bytes + (steps + 64) * token_bytes
    reads = steps * (weight_bytes + 32 * (1.25 * state_bytes + steps / 2 * token_bytes))
    assert many["estimated_seconds"] == pytest.approx(reads / 2900e9, rel=0.015)


@pytest.mark.parametrize("length", [128, 2048, 16384])
def test_recurrent_states_and_tokens_fill_one_cache_at_any_length(length):
    rows = [{"prompt_token_ids": [1], "max_tokens": length, "n": 1000}]
    got = plan_for("Qwen3.5-27B", rows, "--gpus=1", "--max-model-len=32768")
    free_bytes = got["budget_bytes"] - got["weight_bytes"]
    needed_bytes = (144 << 20) + length * (64 << 10)
    assert 0.75 < got["rows_at_once"] * needed_bytes / free_bytes < 1


def test_a_shard_with_fewer_kv_heads_does_not_swell_the_others_states():
    """The first of three has 6 of the 16 linear key heads, and 2 of the 4 KV heads."""
    got = plan("Qwen3.5-27B", "--gpus=3", "--tp=3")
    token_bytes = got["cache_bytes"] / (got["cache_tokens"] + 64)
    assert token_bytes == 32 << 10
    assert 1 < got["recurrent_state_tokens"] * token_bytes / (6 / 16 * (144 << 20)) < 1.15


@pytest.mark.parametrize("stages", [1, 4, 7])
def test_the_least_cache_that_a_refusal_names_is_enough(stages):
    job = ["Qwen3.5-27B", f"--gpus={stages}", f"--pp={stages}"]
    said = plan(*job, "--kv-cache-memory-bytes=1", status=2)
    least = int(re.search(r"must be at least (\d+)", said)[1])
    assert str(least) in plan(*job, f"--kv-cache-memory-bytes={least - 1}", status=2)
    assert "row would not fit" in plan(*job, f"--kv-cache-memory-bytes={least}", status=1)


def test_the_scan_goes_by_the_whole_input_and_not_by_its_start():
    scored = [{"input_ids": [1] * 64}] * 300
    Path("config.json").write_text(json.dumps(published_config("Mixtral-8x22B")))
    job = ["prepare", "--model", ".", "--load-format=dummy", "--gpus=16"]
    manifests = {}
    for name, records in {
        "scored": scored,
        "late": scored + answers(2048, rows=30_000),
        "second": scored[:1] + answers(2048),
        "first": answers(2048) + scored[:1],
    }.items():
        llmbatch(*job, write_jsonl("in.jsonl", records), "-o", name)
        manifests[name] = json.loads(Path(name, "manifest.json").read_text())
    assert [manifest["tensor_parallel_size"] for manifest in manifests.values()] == [4, 8, 8, 8]
    assert manifests["scored"]["workload"] == [
        {"rows": 300, "given": 64, "scored": 63, "generated": 0}
    ]
    # Parts are cut for the replica that was chosen in the end.
    first, second = (len(manifests[name]["parts"]) for name in ("first", "second"))
    assert second == pytest.approx(first, rel=0.15)


def test_parts_shrink_soon_after_a_file_turns_to_long_answers():
    Path("config.json").write_text(json.dumps(published_config("Llama-8B")))
    long = [{"prompt_token_ids": [1] * 8, "max_tokens": 16384}] * 1000
    sizes = {}
    for name, records in {"alone": long, "late": [{"input_ids": [1] * 8}] * 5000 + long}.items():
        rows = write_jsonl("in.jsonl", records)
        llmbatch("prepare", "--model", ".", "--load-format=dummy", rows, "-o", name)
        parts = json.loads(Path(name, "manifest.json").read_text())["parts"]
        sizes[name] = [part["record_end"] - part["record_start"] for part in parts]
    assert sizes["late"][0] < 5000 + 251 + max(sizes["alone"])
    assert max(sizes["late"][1:]) <= max(sizes["alone"]) + 1


def test_an_arrays_tasks_choose_alike_and_a_resume_keeps_the_size():
    """One stand-in GPU has cache for one such row at a time, and two together for more. Every
    token stops its answer, which no plan can know."""
    model = write_checkpoint("model", "qwen3", max_position_embeddings=512, intermediate_size=2048)
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    rows = write_jsonl("in.jsonl", [{"prompt_token_ids": [1], "max_tokens": 400, "n": 40}] * 8)
    job = ["--model", model, rows, "--part-rows=4", "--kv-cache-memory-bytes=400000"]
    job += ["--logprobs=1", "--stop-token-ids", ",".join(map(str, range(vocabulary)))]

    def layout(*arguments):
        log = run(on_mock_gpus(*job, *arguments), env=gpus(2)).stderr
        return re.search(r"\d replicas? of \d", log)[0]

    assert layout("-o", "alone") == "1 replica of 2"
    # Neither task finds a part of the other, and the prepared size is only a guess.
    llmbatch("prepare", *job, "--tp=1", "-o", "0")
    shutil.copytree("0", "1")
    assert [layout("--shard", f"{n}/2", "-o", n) for n in "01"] == ["1 replica of 2"] * 2
    assert layout("--shard=0/2", "--tp=1", "-o", "begun") == "2 replicas of 1"
    assert layout("-o", "begun") == "2 replicas of 1"


@pytest.mark.parametrize(
    ("name", "source", "gpus"),
    [
        ("Llama-70B", "modelopt", 2),
        ("Llama-70B", "option", 2),
        ("Qwen3-32B", "blocks", 1),
        ("Qwen3-235B", "blocks", 4),
    ],
)
def test_fp8_weights_count_a_byte_each(name, source, gpus):
    if source == "modelopt":
        declared = {"quantization": {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}}
        Path("hf_quant_config.json").write_text(json.dumps(declared))
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    blocks["modules_to_not_convert"] = ["lm_head", "model.layers.0.mlp.gate"]
    got = plan(
        name,
        *["--quantization=fp8"] * (source == "option"),
        quantization_config=blocks if source == "blocks" else None,
    )
    assert (got["quantization"], got["gpus"], got["tensor_parallel_size"]) == ("fp8", gpus, gpus)
    expected = 2 * SHAPES[name][-1] - ROUNDED[name]
    assert got["weight_bytes"] * gpus == pytest.approx(expected, rel=0.002)
    assert got["gpu_obstacle"] is None


@pytest.mark.parametrize(("size", "spans_nodes"), [(2, False), (4, True)])
def test_four_small_gpus_on_two_nodes(size, spans_nodes):
    got = plan("Qwen1.5-1.8B", "--gpus=4", "--gpus-per-node=2", "--gpu-memory=22", "--tp", size)
    assert (got["nodes"], got["replicas"]) == (2, 4 // size)
    assert got["replicas_span_nodes"] == spans_nodes


def test_a_model_without_kernels_is_refused_where_gpus_are_asked_for():
    for asked in ("--gpus=8", "--device=cuda"):
        assert "heads of 96" in plan("Llama-8B", asked, head_dim=96, status=2)
    for open_to_the_cpu in ([], ["--gpus=8", "--device=cpu"]):
        assert "heads of 96" in plan("Llama-8B", *open_to_the_cpu, head_dim=96)["gpu_obstacle"]


def test_a_model_that_cannot_fit_says_how_many_gpus_it_needs():
    assert "it needs 16 such GPUs" in plan("Llama-405B", "--gpus", 8, status=2)
    # 131 GiB of weights fit in 8 x 19.3, but not with 20 GiB of cache for 65,536 tokens.
    said = plan("Llama-70B", "--gpus=4", "--gpu-type=a10", status=2)
    assert "it needs 8 such GPUs in one replica, and 16 for a useful batch\n" in said
    capped = plan(
        "Llama-70B", "--gpus=4", "--gpu-type=a10", "--kv-cache-memory-bytes=2147483648", status=2
    )
    assert "for a useful batch within --kv-cache-memory-bytes" in capped
    assert plan("Llama-70B")["gpus"] == 4


def test_too_many_rows_are_blamed_on_their_option():
    card = ["--gpus=1", "--gpu-memory=64"]
    said = plan("Qwen3.5-27B", *card, "--max-num-seqs=65536", status=2)
    rows = re.search(r"--max-num-seqs 65536 is too many.* Without it, (\d+) rows", said)[1]
    assert plan("Qwen3.5-27B", *card, f"--max-num-seqs={rows}")["gpus"] == 1


@pytest.mark.parametrize(
    ("name", "option", "chosen"),
    [
        ("Llama-8B", "auto", "float16"),
        ("Gemma3-27B", "auto", "bfloat16"),
        ("Gemma3-27B", "float16", "float16"),
    ],
)
def test_a_float16_gemma_runs_in_bfloat16_unless_told(name, option, chosen):
    Path("config.json").write_text(json.dumps(published_config(name) | {"dtype": "float16"}))
    rows = write_jsonl("in.jsonl", [{"input_ids": [1, 2]}])
    assert f" in {chosen}" in llmbatch("plan", "--model", ".", rows, "--dtype", option).stdout


def scoring_seconds(name, *arguments, **settings):
    Path("config.json").write_text(json.dumps(published_config(name) | settings))
    rows = write_jsonl("in.jsonl", [{"input_ids": [1] * 1024}] * 8)
    result = llmbatch("plan", "--json", "--model", ".", rows, *arguments)
    return json.loads(result.stdout)["estimated_seconds"]


@pytest.mark.parametrize(("card", "gain"), [("h100", 1.55), ("a100", 1), ("l40s", 1), ("b200", 1)])
def test_fp8_saves_time_only_on_hopper(card, gain):
    job = "Llama-8B", "--gpu-type", card
    ratio = scoring_seconds(*job) / scoring_seconds(*job, "--quantization=fp8")
    assert ratio == pytest.approx(gain, rel=0.05)


@pytest.mark.parametrize("scheme", ["channels", "fbgemm", "uneven-blocks", "modelopt-blocks"])
def test_a_weight_only_scheme_saves_no_arithmetic(scheme):
    scheme = fp8.SCHEMES[scheme]
    Path(scheme.file).write_text(json.dumps(scheme.declaration))
    declared = {"quantization_config": scheme.declaration} if scheme.file == "config.json" else {}
    ratio = scoring_seconds("Llama-8B", **declared) / (8192 * 2 * 7.5e9 / 640e12)
    assert 1 < ratio < 1.05 if scheme.is_weight_only else ratio < 0.8


def test_a_card_is_planned_for_as_the_usage_page_says():
    page = (ROOT / "docs/usage.md").read_text()
    cards = re.findall(r"^\| ([a-z]\d+s?) \|((?: [\d.]+ \|){5})$", page, re.MULTILINE)
    assert len(cards) == 6
    names = ["gpu-memory", "gpu-tflops", "gpu-bandwidth", "link-speed", "network-speed"]
    for card, row in cards:
        figures = [f"--{name}={n}" for name, n in zip(names, row.split()[::2], strict=True)]
        for nodes in ("--gpus-per-node=1", "--gpus-per-node=2"):
            job = "Llama-8B", "--tp=2", nodes
            assert plan(*job, f"--gpu-type={card}") == plan(*job, *figures), card
    smaller = plan("Llama-8B", "--gpu-memory=40", "--gpu-type=a100")
    assert 35 * GIB < smaller["budget_bytes"] < 36 * GIB


def test_a_mixture_takes_longer_than_its_active_weights_alone():
    active = 8192 * 2 * 3.04e9 / 640e12
    assert 1.2 * active < scoring_seconds("Qwen3-30B") < 1.5 * active
    # Even a short step reads nearly every expert.
    reads = 8192 / 256 * 2 * SHAPES["Qwen3-30B"][-1] / 2900e9
    short_steps = scoring_seconds("Qwen3-30B", "--max-num-batched-tokens", 256)
    assert short_steps == pytest.approx(reads, rel=0.05)


def test_a_row_that_cannot_fit_in_the_cache_fails_the_plan():
    cluster = "--gpus", 2, "--gpu-memory", 80
    longest = plan("Llama-70B", *cluster)["cache_tokens"] + 1

    def planned(record, status):
        rows = write_jsonl("long.jsonl", [record])
        return llmbatch("plan", "--json", "--model", ".", *cluster, rows, status=status)

    planned({"prompt_token_ids": [1], "max_tokens": longest - 1}, 0)
    planned({"input_ids": [1] * (longest + 1), "labels": [1] * longest + [-100]}, 0)
    planned({"input_ids": [1] * (longest + 1)}, 1)
    result = planned({"prompt_token_ids": [1], "max_tokens": longest}, 1)
    assert f"--max-model-len {longest} " in result.stderr
    assert json.loads(result.stdout)["longest_row"] == longest + 1


def test_the_counts_are_those_of_the_job(small_job):
    got = json.loads(llmbatch("plan", "--json", *small_job.arguments).stdout)
    rows = read_rows(small_job.expected)
    assert (got["records"], got["rows"], got["rejects"]) == (24, len(rows), 1)
    given = [len(r.tokens) if r.json["finish"] == "scored" else r.prompt_length for r in rows]
    assert got["tokens"] == sum(given)
    assert got["max_targets"] >= sum(len(row.targets["position"]) for row in rows)
    assert got["shapes"] == {
        "generate": {"prompt_token_ids": 8, "prompt": 8},
        "score": {"input_ids": 7},
    }
    assert got["first_rejects"][0]["line"] == 8
    text = llmbatch("plan", *small_job.arguments, "--max-reject-fraction", 0, status=3).stdout
    assert "7 to score, as input_ids" in text


@pytest.mark.threads
@pytest.mark.parametrize("command", [["plan", "--json"], ["plan", "--sample", 500], ["tokenize"]])
def test_the_output_does_not_depend_on_the_threads(small_job, command):
    records = [record | {"padding": "x" * 2000} for record in mixed_records(3000)]
    files = write_jsonl("a.jsonl", records[:2000]), write_jsonl("b.jsonl", records[2000:])
    one, many = (llmbatch(*command, *small_job.settings, *files, "--threads", n) for n in (1, 3))
    assert (one.stdout, one.stderr) == (many.stdout, many.stderr)
    assert "a.jsonl" in one.stdout + one.stderr


def test_a_sample_estimates_a_sorted_input_and_says_so(small_job):
    records = [{"input_ids": [1] * (2 + n // 100), "chosen": ""} for n in range(10_000)]
    files = write_jsonl("a.jsonl", records[:9000]), write_jsonl("b.jsonl", records[9000:])

    def planned(*arguments):
        return llmbatch("plan", *small_job.settings, *files, *arguments).stdout

    exact, estimate = (json.loads(planned("--json", *more)) for more in ([], ["--sample", 1000]))
    assert (exact["sampled"], exact["tokenized_records"]) == (False, 10_000)
    assert (estimate["sampled"], estimate["tokenized_records"]) == (True, 1000)
    for key in ("records", "rows", "shapes", "ignored_fields"):
        assert estimate[key] == exact[key]
    # Three standard errors of the mean of 1,000 lengths that are even from 2 to 101.
    for key in ("tokens", "max_targets", "estimated_disk_bytes"):
        assert estimate[key] == pytest.approx(exact[key], rel=3 * 29 / 51.5 / 1000**0.5)
    assert "estimates" in planned("--sample", 1000).splitlines()[0]
    assert planned("--sample", 10_000) == planned()
    assert json.loads(planned("--json", "--sample", 10, "--limit", 9500))["records"] == 9500


@pytest.mark.parametrize("completions", [1, 3])
def test_the_disk_figure_has_the_extra_fields(small_job, completions):
    draw = random.Random(0).random
    row = {"prompt_token_ids": [1], "max_tokens": 1, "n": completions}
    records = [row | {"embedding": [draw() for _ in range(20_000)]} for _ in range(4)]
    job = [*small_job.settings, write_jsonl("in.jsonl", records), "--device=cpu", "-o", "out"]
    planned = json.loads(llmbatch("plan", "--json", *job).stdout)["estimated_disk_bytes"]
    llmbatch(*job)
    assert planned == pytest.approx(sum(p.stat().st_size for p in part_paths("out")), rel=0.1)
    assert read_rows("out")[-1].json["extra"] == {"embedding": records[-1]["embedding"]}
