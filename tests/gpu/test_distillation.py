"""`--draws` and `--kd-temperatures` against `--logprobs all`, and kd_loss on the GPU's tensors."""

from itertools import product

import numpy as np
import pytest
import torch

import llmbatch
from divergence import stored_logprobs
from gpu_jobs import DEVICE, chosen, run_job, run_jobs
from records import random_records, teacher_records
from shapes import DUMMY, write_shape
from support.harness import TEACHER

TEMPERATURES, DRAWS = [0.5, 1, 2, 8], 200
DISTILLING = [f"--draws={DRAWS}", f"--kd-temperatures={','.join(map(str, TEMPERATURES))}"]
# Both jobs have the same logits, so only float32's sums differ, over up to 128,256 terms.
TOLERANCE = 1e-4
# The teacher's distributions are peaked, and the wide model's are flat and long.
CASES = [(name, ranks) for name in ("teacher", "wide") for ranks in (1, 2)]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: "{}-tp{}".format(*case))


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    wide = write_shape(tmp_path_factory.mktemp("wide"), "Llama-3-8B", layers=1)
    models = {"teacher": (TEACHER, teacher_records(3)), "wide": (wide, random_records(3), DUMMY)}
    arguments = {}
    for name, ranks in chosen(request, "case"):
        job = (*models[name], f"--tp={ranks}")
        arguments[name, ranks, "all"] = (*job, "--logprobs=all")
        arguments[name, ranks, "few"] = (*job, "--logprobs=8", *DISTILLING)
    return run_jobs(arguments)


def columns(jobs, case, *names):
    """The whole distributions in float64, and then the other job's columns."""
    wholes, rows = (jobs[(*case, kind)].result() for kind in ("all", "few"))
    assert [row.tokens.tolist() for row in rows] == [row.tokens.tolist() for row in wholes]
    stored = (np.concatenate([row.targets[name] for row in rows]) for name in names)
    return stored_logprobs(wholes).double(), *(torch.from_numpy(c).to(DEVICE) for c in stored)


@each_case
def test_stored_values_agree_with_the_whole_distributions(jobs, case):
    dense, ids, drawn, normalizers = columns(
        jobs, case, "draw_ids", "draw_logprobs", "log_normalizer"
    )
    assert ids.shape == (len(dense), DRAWS)
    expected = torch.stack([(dense / t).logsumexp(-1) for t in TEMPERATURES], -1)
    errors = [
        (drawn - dense.gather(-1, ids.long())).abs().max(),
        (normalizers - expected).abs().max(),
    ]
    print(f"\n{case}: draws' logprobs within {errors[0]:.1e}, normalisers {errors[1]:.1e}", end=" ")
    assert all(error < TOLERANCE for error in errors)
    assert (ids.diff() >= 0).all()


@each_case
@pytest.mark.parametrize("order", ["id", "probability"])
def test_draws_follow_the_whole_distributions(jobs, case, order):
    """With the tokens laid end to end on [0, 1], a random point within each draw's own stretch is
    uniform. By id this shows a shard that is favoured, and by probability a tail that is cut."""
    dense, ids = columns(jobs, case, "draw_ids")
    odds, places = dense.softmax(-1), ids.long()
    if order == "probability":
        odds, ranking = odds.sort(-1)
        places = ranking.argsort(-1).gather(-1, places)
    ends, lengths = (values.gather(-1, places).cpu().numpy() for values in (odds.cumsum(-1), odds))
    points = ends - lengths * np.random.RandomState(0).rand(*ends.shape)
    bins = 100
    counts = np.histogram(points.clip(0, 1), bins, (0, 1))[0]
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    deviations = (statistic - (bins - 1)) / np.sqrt(2 * (bins - 1))
    print(f"\n{case}: {points.size} draws by {order}, {deviations:+.1f} deviations", end=" ")
    # Pearson's statistic, on both sides: too even would mean dependent draws.
    assert abs(deviations) < 4.5


@pytest.fixture(scope="module")
def batches(tmp_path_factory):
    """What the package reads from the GPU's files, by the job's kind."""
    folder = tmp_path_factory.mktemp("jobs")
    kinds = {"few": ["--logprobs=8", "--mass=0.999", *DISTILLING], "all": ["--logprobs=all"]}
    for kind, options in kinds.items():
        run_job(TEACHER, teacher_records(3)[3:8], *options, output=folder / kind)
    return {kind: llmbatch.collate(list(llmbatch.Dataset(folder / kind))) for kind in kinds}


@pytest.mark.parametrize("tail", ["bucket", "renormalize", "draws", "none"])
def test_kd_loss_on_the_device_equals_the_cpus(batches, tail):
    batch = batches["all" if tail == "none" else "few"]
    shape = (*batch["input_ids"].shape, batches["all"]["logprobs"].shape[-1])
    student = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))

    def loss_and_gradient(device, batch_device, **settings):
        logits = student.to(device, copy=True).requires_grad_()
        moved = {name: values.to(batch_device) for name, values in batch.items()}
        loss = llmbatch.kd_loss(logits, moved, tail=tail.replace("none", "bucket"), **settings)
        assert loss.device == logits.device
        return loss.detach().cpu(), torch.autograd.grad(loss, logits)[0].cpu()

    errors = []
    for divergence, temperature in product(["forward", "reverse", "jsd"], [1, 2]):
        settings = {"divergence": divergence, "temperature": temperature}
        expected = loss_and_gradient("cpu", "cpu", **settings)
        for batch_device in ("cpu", DEVICE):
            got = loss_and_gradient(DEVICE, batch_device, **settings)
            errors += [(a - b).norm() / b.norm() for a, b in zip(got, expected, strict=True)]
    worst = torch.stack(errors).max()
    print(f"\nkd_loss with the tail {tail}: losses and gradients within {worst:.1e}", end=" ")
    assert worst < 1e-4  # float32 in another order, over a thousand tokens
