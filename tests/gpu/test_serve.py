"""On a GPU too, a server's reply has the batch job's bits, whatever else is being served."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import llmbatch
from gpu_jobs import DEVICE, LOOPBACK, MAX_LENGTH, run_job
from shapes import DUMMY, write_shape
from support.checkpoints import random_tokens
from support.harness import TEACHER
from support.servers import assert_same_bits, serving

CLIENTS = 8
PROMPT = random_tokens(150)
RECORDS = [{"input_ids": random_tokens(2 + 37 * n % 500, n)} for n in range(24)] + [
    {"input_ids": PROMPT + answer, "labels": [-100] * len(PROMPT) + answer}
    for answer in (random_tokens(1 + 9 * n, n) for n in range(8))
]


@pytest.mark.parametrize(
    ("model", "shards", "stages"),
    [("teacher", 1, 1), ("teacher", 2, 1), ("teacher", 1, 2), ("wide", 1, 1)],
)
def test_replies_have_the_jobs_bits(tmp_path, model, shards, stages):
    folder = TEACHER if model == "teacher" else write_shape(tmp_path, "Llama-3-8B", layers=1)
    common = [f"--tp={shards}", "--kd-temperatures=2", f"--kv-cache-memory-bytes={1 << 28}"]
    common += [DUMMY] * (model == "wide")
    own = [f"--device={DEVICE}", f"--max-model-len={MAX_LENGTH}", "--store=float32", "--threads=2"]
    own += ["--max-num-batched-tokens=700", "--query-ids=4", f"--pp={stages}", "--allow-shared-gpu"]
    launch = {"ranks": shards * stages if shards * stages > 1 else None, "env": LOOPBACK}
    with ThreadPoolExecutor(CLIENTS) as pool:
        job = pool.submit(run_job, folder, RECORDS, *common)
        with serving("--model", folder, *common, *own, **launch) as server:
            stored = job.result()

            def check(client):
                assert_same_bits(server.score(RECORDS[client::CLIENTS]), stored[client::CLIENTS])
                # Query ids, beside rows that have none.
                record, targets = RECORDS[-client], stored[-client].targets
                (row,) = server.score([record | {"query_ids": targets["top_ids"][:, 1:4]}])
                np.testing.assert_array_equal(
                    row["query_logprobs"], targets["top_logprobs"][:, 1:4]
                )

            list(pool.map(check, range(CLIENTS)))
            check(1)
            assert server.json("/stats")["shared_tokens"] > 0


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_the_client_serves_workers_that_fork_after_cuda_has_started():
    options = [f"--device={DEVICE}", f"--kv-cache-memory-bytes={1 << 26}", "--threads=2"]
    ids = torch.tensor([PROMPT])
    with serving("--model", TEACHER, f"--max-model-len={MAX_LENGTH}", *options) as server:
        teacher = llmbatch.Teacher(server.url)
        expected = teacher.score(ids.to(DEVICE))
        assert torch.cuda.is_initialized() == (DEVICE == "cuda")
        forking = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
        batches = list(DataLoader([ids] * 4, None, collate_fn=teacher.score, **forking))
    torch.testing.assert_close(batches, [expected] * 4, rtol=0, atol=0)
