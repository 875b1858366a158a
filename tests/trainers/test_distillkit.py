import json
import shutil
from pathlib import Path

import pytest

from support.exports import export, read_export, shift_export
from support.harness import TEACHER

distillkit = pytest.importorskip("distillkit.main", reason="DistillKit is not installed")


def own_loss(folder, tail):
    rows = read_export(folder)
    k = len(rows[0]["token_ids"][0])
    settings = {
        "model": str(TEACHER),
        "model_kwargs": {"dtype": "float32"},
        "output_path": f"{folder}.trained",
        "use_flash_attention": False,
        "sequence_length": len(rows[0]["input_ids"]),
        "dataset": {
            "train_dataset": {"repo_id": str(Path(folder).resolve()), "split": "train"},
            "prepacked": True,
        },
        "teacher": {
            "kind": "dataset",
            "logprob_compressor": {"d": 958, "k": k, "exact_k": k, "residual_bins": []},
        },
        "loss_functions": [
            {"function": "kl", "weight": 1, "temperature": 1, "missing_probability_handling": tail}
        ],
        "training_args": {
            "remove_unused_columns": False,
            "per_device_train_batch_size": len(rows),
            "num_train_epochs": 1,
            "learning_rate": 0,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,
            "use_cpu": True,
            "bf16": False,
            "report_to": "none",
        },
    }
    distillkit.do_distill(distillkit.DistillationRunConfig.model_validate(settings))
    state = json.loads(Path(f"{folder}.trained/checkpoint-1/trainer_state.json").read_text())
    return next(entry["loss"] for entry in state["log_history"] if "loss" in entry)


# `zero` renormalises the teacher alone, so its loss is near 0 only if the entries hold nearly all.
# The bucket of `symmetric_uniform` is infinite if they hold so much that it rounds to 1.
@pytest.mark.parametrize(("tail", "entries"), [("zero", 256), ("symmetric_uniform", 8)])
def test_the_teacher_has_nothing_to_learn(job, tail, entries):
    export("distillkit", job, "--logprobs", entries, to="right")
    shift_export(shutil.copytree("right", "shifted"), "token_ids", "top_values")
    right, shifted = own_loss("right", tail), own_loss("shifted", tail)
    print(f"\nloss {right:.5f}, shifted {shifted:.2f}")
    assert abs(right) < 0.01
    assert shifted > 1
