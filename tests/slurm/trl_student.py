"""Trains with TRL's ServerDistillationTrainer against TEACHER_URL, and then again from the same
seed with Transformers in the server's place. It writes the losses of both to losses.json.

usage: trl_student.py TEACHER_FOLDER
"""

import importlib.machinery
import json
import os
import socket
import sys
from pathlib import Path
from unittest.mock import MagicMock

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

LOSSES = {
    "forward": {"beta": 0.0, "loss_top_k": 16},
    "mixed": {"beta": 0.5, "loss_top_k": 1},
    "reverse": {"beta": 1.0, "loss_top_k": 1},
}
PROMPTS = ["The", "Once upon a time", "Why is the sky blue?", "One, two, three, four,"] * 3


def stand_in_for_vllm():
    """TRL's client will not start unless it can import vLLM, though scoring calls none of it."""
    modules = ["", ".sampling_params", ".utils.network_utils"]
    modules += [f".distributed.weight_transfer.{name}" for name in ("nccl_common", "packed_tensor")]
    for name in (f"vllm{suffix}" for suffix in modules):
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        sys.modules[name] = MagicMock(__spec__=spec, __path__=[], __version__="0.35.0")


class TransformersTeacher:
    """What TRL's client returns, without that client or any server."""

    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def get_sequence_logprobs(self, sequences, prompt_lengths, top_logprobs, temperature):
        assert temperature == 1
        result = {"logprobs": [], "logprob_token_ids": [], "actual_logprobs": []}
        for tokens, start in zip(sequences, prompt_lengths, strict=True):
            ids = torch.tensor(tokens)
            logprobs = self.model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
            best = logprobs.topk(top_logprobs)
            result["logprobs"].append(best.values.tolist())
            result["logprob_token_ids"].append(best.indices.tolist())
            result["actual_logprobs"].append(logprobs.gather(1, ids[start:, None]).tolist())
        return result


def train(folder, settings, teacher=None):
    from trl.experimental import server_distillation

    set_seed(0)
    config = server_distillation.ServerDistillationConfig(
        output_dir="student",
        teacher_model_server_url=os.environ["TEACHER_URL"],
        max_steps=3,
        per_device_train_batch_size=4,
        max_completion_length=8,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        **settings,
    )
    trainer = server_distillation.ServerDistillationTrainer(
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        processing_class=AutoTokenizer.from_pretrained(folder),
    )
    if teacher:
        trainer.teacher_client = teacher
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def main(folder):
    stand_in_for_vllm()
    teacher = TransformersTeacher(folder)
    losses = {
        name: {"served": train(folder, own), "transformers": train(folder, own, teacher)}
        for name, own in LOSSES.items()
    }
    Path("losses.json").write_text(json.dumps({"host": socket.gethostname(), "losses": losses}))


if __name__ == "__main__":
    main(sys.argv[1])
