"""Gemma's embedding scale is rounded as Transformers rounds it, but not in a folder of 0.1.0."""

import numpy as np
import pytest
import torch

from gpu_jobs import DEVICE, DRY_RUN, run_job
from support import oracle, unrounded_gemma


def mean_divergence(model, rows):
    stored = (torch.from_numpy(row.targets["logprobs"]).to(DEVICE) for row in rows)
    expected = (oracle.distributions(model, row.tokens) for row in rows)
    return np.mean([float(kl.mean()) for kl in map(oracle.divergences, expected, stored)])


@pytest.mark.parametrize("is_old", [False, True], ids=["new", "begun-by-0.1.0"])
def test_the_job_is_nearer_to_the_model_with_its_scale(tmp_path, is_old):
    folder = unrounded_gemma.write_model(tmp_path / "model")
    output = unrounded_gemma.begin_folder(tmp_path / "out") if is_old else "out"
    rows = run_job(folder, unrounded_gemma.RECORDS, *unrounded_gemma.OPTIONS, output=output)
    model = oracle.load(folder, device=DEVICE)
    unrounded = mean_divergence(model, rows)
    scale = model.get_input_embeddings().embed_scale
    scale.copy_(scale.bfloat16())
    rounded = mean_divergence(model, rows)
    print(f"KL {rounded:.3e} from the model with a rounded scale, {unrounded:.3e} from the other")
    assert unrounded < rounded if is_old or DRY_RUN else rounded < unrounded
