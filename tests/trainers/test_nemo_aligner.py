"""NeMo and Megatron need GPUs. So NeMo-Aligner's loader, collation and loss are taken out of its
files by name, and run with Transformers' model and stand-ins for tensor parallelism over one rank.
"""

import ast
import json
import logging
import os
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import numpy as np
import pytest

from support.exports import export, read_export, shift_export
from support.harness import TEACHER

if not (package := find_spec("nemo_aligner")):
    pytest.skip("no checkout of NeMo-Aligner is on PYTHONPATH", allow_module_level=True)
CHECKOUT = Path(package.origin).parent.parent
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))


def definition(path, name):
    names = {"json": json, "logging": logging, "np": np, "os": os, "torch": torch}
    names |= {"Dataset": object, "parallel_state": Mock(), "tensor_parallel": Mock()}
    names["parallel_state"].get_tensor_model_parallel_world_size.return_value = 1
    vocabulary = names["tensor_parallel"].utils.VocabUtility
    vocabulary.vocab_range_from_per_partition_vocab_size = lambda size, *_: (0, size)
    names["get_ltor_masks_and_position_ids"] = lambda *_: (torch.ones(1, 1, 1, 1), None, None)
    tree = ast.parse((CHECKOUT / path).read_text())
    tree.body = [node for node in tree.body if getattr(node, "name", None) == name]
    exec(compile(tree, path, "exec"), names)
    return names[name]


def own_loss(chunks, chunk_rows, backward_kl):
    files = definition("nemo_aligner/data/nlp/builders.py", "ChunkedJsonl")
    dataset = definition("nemo_aligner/data/nlp/datasets.py", "KnowledgeDistillationDataset")
    collate = definition("examples/nlp/gpt/train_gpt_knowledge_distillation.py", "_collate_fn")
    function = definition("nemo_aligner/utils/distributed.py", "_TopKLogitsCrossEntropy")

    lines = files("exported/train_CHUNK_ID.jsonl", chunks, chunk_rows)
    config = SimpleNamespace(data=SimpleNamespace(top_k=None))
    rows = dataset(config, None, "train", None, np.arange(len(lines)), lines, 128, 0)
    batch = collate([rows[i] for i in range(len(rows))], eos_id=2)
    student = transformers.AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    targets = [batch[name] for name in ("topk_logits", "topk_token_ids", "labels")]
    with patch("torch.distributed.all_reduce"):
        losses, *_ = function.apply(student(batch["tokens"]).logits, *targets, 1, 0, backward_kl)
    loss = (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum()
    loss.backward()
    assert all(weights.grad.isfinite().all() for weights in student.parameters())
    return loss.item()


@pytest.mark.parametrize("backward_kl", [False, True])
def test_the_teacher_has_nothing_to_learn(job, backward_kl):
    export("nemo-aligner", job, "--file-rows", 4)
    assert len(read_export()) == 8
    right = own_loss(2, 4, backward_kl)
    shift_export("exported", "topk_token_ids", "topk_logits")
    shifted = own_loss(2, 4, backward_kl)
    print(f"\nloss {right:.5f}, shifted {shifted:.2f}")
    assert abs(right) < 0.01
    assert shifted > 1
