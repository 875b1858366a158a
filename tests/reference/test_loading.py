"""Dataset and Stream under PyTorch's DataLoader, with workers."""

import copy
import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from llmbatch import DataError, Dataset, collate
from support import harness
from support.documents import code_blocks

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    records = [{"input_ids": [5 + n] * (2 + n % 7)} for n in range(101)]
    options = ["--device", "cpu", "--logprobs", 4, "--part-rows", 16, "-o", folder / "out"]
    harness.llmbatch(
        "--model", harness.TEACHER, *options, harness.write_jsonl(folder / "in", records)
    )
    return Dataset(folder / "out")


def records(batches):
    return [batch["record"].tolist() for batch in batches]


def flat(batches):
    return [record for batch in batches for record in batch]


def stream_of(rows, rank=0, world_size=2):
    return rows.stream(seed=1, rank=rank, world_size=world_size, buffer_bytes=10_000)


def test_four_forked_workers_read_after_the_parent(rows):
    expected = list(DataLoader(rows, 8, collate_fn=collate))
    assert flat(records(expected)) == list(range(101))
    batches = list(DataLoader(rows, 8, collate_fn=collate, num_workers=4))
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("batch_size", [1, 8, 64])
def test_ranks_take_as_many_steps_and_miss_no_row(rows, workers, batch_size):
    shares = [
        records(stream_of(rows, rank).batches(batch_size, num_workers=workers)) for rank in (0, 1)
    ]
    for share in shares:
        assert [len(batch) for batch in share] == [len(b) for b in torch.ones(51).split(batch_size)]
    assert set(flat(shares[0] + shares[1])) == set(range(101))


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_batches_resume_exactly(rows, workers):
    """Each run reads a few batches from the state that the last one left, past the epoch's end."""
    whole = records(stream_of(rows).batches(4, num_workers=workers))
    state, pieces = stream_of(rows).state_dict(), []
    for count in 1, 2, 4, 5, 1, 1:
        stream = stream_of(rows)
        stream.load_state_dict(json.loads(json.dumps(state)))
        pieces += records(islice(stream.batches(4, num_workers=workers), count))
        state = stream.state_dict()
    assert pieces == whole
    assert len(whole) == 13


def test_spawned_workers_resume_as_forked_ones(rows):
    stream = stream_of(rows)
    stream.set_epoch(3)
    batches = stream.batches(4, num_workers=2)
    list(islice(batches, 5))
    resumed = stream_of(rows)
    resumed.load_state_dict(stream.state_dict())
    spawned = list(resumed.batches(4, num_workers=2, multiprocessing_context="spawn"))
    torch.testing.assert_close(spawned, list(batches), rtol=0, atol=0)
    assert len(spawned) == 8


def test_batches_leave_the_global_generator_alone(rows):
    before = torch.get_rng_state()
    next(stream_of(rows).batches(4))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_plain_loaders_workers_follow_the_epoch(rows):
    stream = copy.deepcopy(stream_of(rows, world_size=1))
    options = {"collate_fn": collate, "num_workers": 4}
    lasting, orders = DataLoader(stream, 8, persistent_workers=True, **options), []
    for epoch in range(2):
        stream.set_epoch(epoch)
        orders.append(records(lasting))
        assert orders[-1] == records(DataLoader(stream, 8, **options))
        assert sorted(flat(orders[-1])) == list(range(101))
    assert orders[0] != orders[1]


@pytest.mark.parametrize("workers", [0, 4])
def test_torchdatas_loader_resumes_exactly(rows, workers):
    def loader(epoch=0):
        stream = stream_of(rows)
        stream.set_epoch(epoch)
        return StatefulDataLoader(stream, 4, collate_fn=collate, num_workers=workers)

    whole, first = records(loader(2)), loader(2)
    pieces, state = records(islice(first, 3)), first.state_dict()
    for count in 2, 8, None:
        resumed = loader()
        resumed.load_state_dict(state)
        pieces += records(islice(resumed, count))
        state = resumed.state_dict()
    assert pieces == whole


def test_what_could_not_resume_exactly_is_refused(rows):
    stream = stream_of(rows)
    next(iter(DataLoader(stream, 4, collate_fn=collate, num_workers=2)))
    with pytest.raises(RuntimeError, match=r"read it through stream\.batches"):
        stream.state_dict()
    next(stream.batches(4, num_workers=2))
    stream.load_state_dict(stream.state_dict())
    with pytest.raises(RuntimeError, match=r"read through stream\.batches"):
        next(iter(DataLoader(stream, 4, collate_fn=collate, num_workers=2)))
    for batch_size, workers in (4, 3), (5, 2):
        with pytest.raises(ValueError, match="keep batch_size and num_workers"):
            stream.batches(batch_size, num_workers=workers)
    with pytest.raises(ValueError, match="in_order=False"):
        stream.batches(4, num_workers=2, in_order=False)
    assert len(list(stream.batches(4, num_workers=2))) == 12
    stream.load_state_dict(stream.state_dict())
    assert list(stream.batches(5, num_workers=3)) == []  # between epochs they may change


def test_a_workers_error_names_the_part(rows, tmp_path):
    for path in rows.folders[0].iterdir():
        (tmp_path / path.name).write_bytes(b"" if "000003" in path.name else path.read_bytes())
    with pytest.raises(DataError, match=r"part-000003\.h5"):
        list(Dataset(tmp_path).stream().batches(4, num_workers=2))


def test_the_manuals_examples_run():
    Path("DIR").symlink_to(harness.TEACHER)
    prompts = harness.write_jsonl("prompts.jsonl", [{"prompt": "Once upon a time", "n": 3}])
    harness.llmbatch("--model", "DIR", "--device", "cpu", "--max-tokens", 5, prompts)
    names = {}
    for example in code_blocks(harness.ROOT / "docs/python.md", "python"):
        exec(example, names)
    assert len(names["graded"]) == len(names["texts"]) == 3
    assert names["stream"].epoch == 1
    assert all(weight.grad.any() for weight in names["student"].parameters())
