"""Dataset.stream in one process. tests/reference/test_loading.py has it under DataLoader."""

import json
import shutil
import sys
import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
import pytest

from llmbatch import DataError, Dataset
from made_up_output import write_output
from support import harness

SMALL_BUFFER = 40_000  # some 20 rows


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stream") / "out"
    write_output(folder, edges=(0, 2, 3, 40, 41, 101))
    return Dataset(folder).select_columns("logprob")


def keys(rows):
    return [(row["record"], row["sample"]) for row in rows]


@pytest.mark.parametrize("world_size", [1, 2, 7, 150])
@pytest.mark.parametrize("buffer_bytes", [1, SMALL_BUFFER, 1 << 30])
def test_ranks_get_equal_counts_and_every_row(rows, world_size, buffer_bytes):
    options = {"world_size": world_size, "buffer_bytes": buffer_bytes}
    streams = [rows.stream(rank=rank, **options) for rank in range(world_size)]
    shares = [keys(stream) for stream in streams]
    assert {*map(len, shares), *map(len, streams)} == {-(-len(rows) // world_size)}
    seen = Counter(key for share in shares for key in share)
    assert sorted(seen) == keys(rows)
    assert seen.total() - len(rows) < world_size
    assert max(seen.values()) <= 2


def test_a_subset_streams_its_own_rows_with_their_values(rows):
    subset = rows.select([*range(100, 0, -3), 4, 4])
    streamed = sorted(subset.stream(buffer_bytes=SMALL_BUFFER), key=lambda row: keys([row]))
    for row, other in zip(streamed, sorted(subset, key=lambda row: keys([row])), strict=True):
        np.testing.assert_array_equal(row["logprob"], other["logprob"])


def test_seed_and_epoch_decide_the_order(rows):
    orders, unshuffled = [], keys(rows)
    for seed, epoch in (0, 0), (0, 1), (1, 0):
        stream = rows.stream(seed=seed, buffer_bytes=SMALL_BUFFER)
        stream.set_epoch(epoch)
        orders.append([unshuffled.index(key) for key in keys(stream)])
        assert keys(stream) == keys(rows.select(orders[-1]))
    correlations = np.corrcoef([range(len(rows)), *orders]) - np.eye(4)
    assert np.abs(correlations).max() < 4 / np.sqrt(len(rows))


def test_blocks_of_many_rows_mix_and_bound_the_memory():
    write_output("out", edges=range(0, 2001, 400), length=42, top=40)
    rows, buffer_bytes = Dataset("out"), 2 << 20
    stream = rows.stream(buffer_bytes=buffer_bytes)
    tracemalloc.start()
    order = keys(stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sorted(order) == keys(rows.details())
    assert peak < buffer_bytes + (2 << 20)  # one read's worth, of 20 MiB in all
    records = np.array(order)[:, 0]
    assert np.mean(np.abs(np.diff(records)) <= 1) < 0.05
    assert len(set(records[:50] // 400)) == 5


@pytest.mark.parametrize("stop", [0, 1, 19, 20, 21, 33, 34])
def test_a_state_resumes_exactly_on_every_rank(rows, stop):
    def stream(rank):
        return rows.stream(seed=3, rank=rank, world_size=3, buffer_bytes=SMALL_BUFFER)

    first = stream(0)
    first.set_epoch(2)
    list(islice(first, stop))
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(3):
        whole, resumed = stream(rank), stream(rank)
        whole.set_epoch(2)
        resumed.load_state_dict(state)
        resumed.set_epoch(resumed.epoch)
        assert resumed.state_dict() == state
        again = stream(rank)
        begun = keys(islice(resumed, 5))
        again.load_state_dict(resumed.state_dict())
        assert begun + keys(again) == keys(whole)[stop:]
        assert keys(again) == keys(whole)  # only one pass resumes


def test_a_new_epoch_starts_at_its_beginning(rows):
    stream, fresh = rows.stream(), rows.stream()
    next(iter(stream))
    stream.load_state_dict(stream.state_dict())
    for each in stream, fresh:
        each.set_epoch(1)
    assert stream.state_dict() == fresh.state_dict()
    assert keys(stream) == keys(fresh)


def test_a_state_fits_only_its_own_stream(rows):
    state = rows.stream().state_dict()
    moved = Dataset(shutil.copytree(rows.folders[0], "moved"))
    moved.select_columns("logprob").stream().load_state_dict(state)
    for other in moved, rows.select(range(50)):
        with pytest.raises(DataError, match="other folders, parts, rows or columns"):
            other.stream().load_state_dict(state)
    for name in "seed", "world_size", "buffer_bytes":
        with pytest.raises(ValueError, match=f"{name} is 2, and was"):
            rows.stream(**{name: 2}).load_state_dict(state)
    with pytest.raises(ValueError, match="rank is 1"):
        rows.stream(rank=1)


def test_the_order_is_the_same_without_torch(rows):
    script = f"""if True:
        import sys
        sys.modules["torch"] = None
        import llmbatch
        rows = llmbatch.Dataset(sys.argv[1]).select_columns("logprob")
        print([(row["record"], row["sample"]) for row in rows.stream(buffer_bytes={SMALL_BUFFER})])
        llmbatch.kd_loss
    """
    settings = {"PYTHONPATH": harness.ROOT / "src/python"}
    result = harness.run([sys.executable, "-c", script, rows.folders[0]], env=settings, status=1)
    assert result.stdout.strip() == str(keys(rows.stream(buffer_bytes=SMALL_BUFFER)))
    assert "llmbatch.kd_loss needs PyTorch" in result.stderr
