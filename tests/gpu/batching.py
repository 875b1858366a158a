"""Runs one job batched in several ways, and compares the bits."""

from gpu_jobs import run_jobs
from records import MANY_RECORDS
from support.checkpoints import random_tokens
from support.harness import assert_same_rows

ALL_AT_ONCE = "--max-num-seqs=1024 --max-num-batched-tokens=8448"


def run_each_way(model, ways, *options, records=MANY_RECORDS):
    return run_jobs({way: (model, records, *options, *way.split()) for way in [ALL_AT_ONCE, *ways]})


def assert_same_as_all_at_once(jobs, way):
    rows, expected = jobs[way].result(), jobs[ALL_AT_ONCE].result()
    limit = int(way.partition("--limit=")[2] or len(expected))
    assert_same_rows(rows, [row for row in expected if row.record < limit])


def assert_same_in_shards(model, shards, *options):
    """A sum of four depends on its order, which NCCL would choose by the size of the step. The
    larger step here is also cut in halves, whose sums overlap the arithmetic."""
    records = [record | {"max_tokens": 2} for record in MANY_RECORDS[:3]] + [MANY_RECORDS[-1]]
    records += [{"input_ids": random_tokens(length, length)} for length in (9, *range(499, 504))]
    way = "--max-num-seqs=4 --max-num-batched-tokens=1000 --refill"
    jobs = run_each_way(model, [way], f"--tp={shards}", *options, records=records)
    assert_same_as_all_at_once(jobs, way)
