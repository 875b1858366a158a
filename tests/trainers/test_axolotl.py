import json
import math
import shutil
from pathlib import Path

import pytest

from support.exports import export, read_export, shift_export
from support.harness import TEACHER

pytest.importorskip("axolotl", reason="axolotl is not installed")


def own_loss(folder, temperature):
    from axolotl.cli.config import load_cfg
    from axolotl.common.datasets import load_datasets
    from axolotl.train import setup_model_and_trainer

    count = len(read_export(folder))
    settings = {
        "base_model": str(TEACHER),
        "output_dir": f"{folder}.trained",
        "plugins": ["axolotl.integrations.kd.KDPlugin"],
        "kd_trainer": True,
        "kd_alpha": 1.0,
        "kd_ce_alpha": 0.0,
        "kd_temperature": temperature,
        "kd_normalize_topk": True,
        "datasets": [{"path": str(Path(folder).resolve()), "split": "train"}],
        "dataset_prepared_path": f"{folder}.prepared",
        "dataset_num_proc": 1,
        "dataloader_num_workers": 0,
        "sequence_len": 128,
        "micro_batch_size": count,
        "gradient_accumulation_steps": 1,
        "max_steps": 1,
        "learning_rate": 0,
        "optimizer": "adamw_torch",
        "logging_steps": 1,
        "bf16": False,
        "fp16": False,
        "float32": True,
    }
    config = Path(f"{folder}.yaml")
    config.write_text(json.dumps(settings))
    loaded = load_cfg(str(config))
    data = load_datasets(cfg=loaded)
    assert len(data.train_dataset) == count
    trainer, *_ = setup_model_and_trainer(loaded, data)
    trainer.args.logging_nan_inf_filter = False
    loss = trainer.train().training_loss
    assert math.isfinite(float(trainer.state.log_history[0]["grad_norm"]))
    return loss


@pytest.mark.parametrize("temperature", [1.0, 1.25])
def test_the_teacher_has_nothing_to_learn(job, temperature):
    export("axolotl", job, "--kd-temperature", temperature, to="right")
    shift_export(shutil.copytree("right", "shifted"), "target_token_ids", "target_logprobs")
    right, shifted = (own_loss(name, temperature) for name in ("right", "shifted"))
    print(f"\nloss {right:.5f}, shifted {shifted:.2f}")
    assert abs(right) < 0.01
    assert shifted > 1
