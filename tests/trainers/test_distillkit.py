import json
import shutil
from pathlib import Path

import pytest
from distillkit.configuration import DistillationRunConfig
from distillkit.main import do_distill

from exports import export, read_export, shift_export
from harness import TEACHER


def own_loss(folder, tail):
    # DistillKit's TRL wants Transformers 4, which has another name for this class.
    student = Path(shutil.copytree(TEACHER, f"{folder}.student"))
    config = student / "tokenizer_config.json"
    config.write_text(config.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))
    rows = read_export(folder)
    k = len(rows[0]["token_ids"][0])
    settings = {
        "model": str(student),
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
    do_distill(DistillationRunConfig.model_validate(settings))
    state = json.loads(Path(f"{folder}.trained/checkpoint-1/trainer_state.json").read_text())
    return next(entry["loss"] for entry in state["log_history"] if "loss" in entry)


# Its bucket is infinite where the student's mass on the entries rounds to 1, as it does on 256.
@pytest.mark.parametrize(("tail", "entries"), [("zero", 256), ("symmetric_uniform", 8)])
def test_the_teacher_has_nothing_to_learn(job, tail, entries):
    export("distillkit", job, "--logprobs", entries, to="right")
    shift_export(shutil.copytree("right", "shifted"), "token_ids", "top_values")
    right, shifted = own_loss("right", tail), own_loss("shifted", tail)
    print(f"\nloss {right:.5f}, shifted {shifted:.2f}")
    assert abs(right) < 0.01
    assert shifted > 1
