"""`llmbatch doctor --model` runs a model's first layers in each sensible layout."""

import json

import pytest

from support.checkpoints import write_checkpoint
from support.harness import llmbatch, run
from support.small_jobs import gpus, on_mock_gpus, only_error

SMALL = ["--max-model-len=24", "--max-num-batched-tokens=64", "--max-num-seqs=8", "--threads=1"]


def on_two_gpus(*options, fault=None, status=0):
    model = write_checkpoint("model", "llama3", num_hidden_layers=8)
    words = on_mock_gpus("doctor", "--model", model, *SMALL, *options, ranks=2)
    return run(words, env=gpus(2, fault), status=status)


def layouts(report):
    return {
        (one["tensor_parallel_size"], one["pipeline_parallel_size"]): one
        for one in report["model"]["layouts"]
    }


def test_each_layout_is_compared_and_timed():
    report = json.loads(on_two_gpus("--json").stdout)
    assert (report["ok"], report["model"]["layers_run"], report["model"]["layers"]) == (True, 6, 8)
    assert report["model"]["speeds"]["gpu_tflops"] == 0.1  # the stand-in's
    found = layouts(report)
    assert [(size, one["replicas"]) for size, one in found.items()] == [
        ((1, 1), 2),
        ((1, 2), 1),
        ((2, 1), 1),
    ]
    assert all(one["same_bits"] for one in found.values())
    assert found[1, 2]["difference"] == 0 < found[2, 1]["difference"] < 1e-4
    for one in found.values():
        assert min(*one["scoring"].values(), *one["generating"].values()) > 0


@pytest.mark.parametrize(
    ("fault", "where", "what"),
    [
        ("garbled", "2 stages of 1 shard, replica 0", "other bits"),
        ("wrong@1", "1 shard, replica 1 (from rank 1", "values far from"),
    ],
)
def test_a_faulty_link_or_device_is_named(fault, where, what):
    result = on_two_gpus("--pp=2", "--json", fault=fault, status=1)
    report = json.loads(result.stdout)
    assert (report["ok"], list(layouts(report))) == (False, [(1, 1), (1, 2)])
    assert report["fault"] in only_error(result.stderr)
    assert where in report["fault"]
    assert what in report["fault"]


def test_the_text_has_a_line_for_each_layout():
    model = write_checkpoint("model", "qwen3.5-moe")
    options = ["--device=cpu", "--workers-per-device=2", "--pp=2", *SMALL]
    *_, plain, cut, verdict = llmbatch("doctor", "--model", model, *options).stdout.splitlines()
    assert (plain.split()[:3], cut.split()[:3]) == (["1", "1", "2"], ["1", "2", "1"])
    assert cut.endswith("-  the same bits")
    assert verdict.startswith("No fault")


def test_logits_that_are_not_finite_are_a_fault():
    def poison(tensors):
        tensors["model.norm.weight"][0] = float("nan")

    model = write_checkpoint("model", "llama3", edit=poison)
    said = llmbatch("doctor", "--model", model, "--device=cpu", *SMALL, status=1).stderr
    assert "not finite" in only_error(said)
