"""Output folders of any shape without a model: NumPy makes up the distributions, and the store
writes them through tests/support/tools/write_parts.c."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

from llmbatch._manifest import derive_job_id
from support.harness import Row, run, tool, write_jsonl

FINISHES = ["stop", "length", "scored", "truncated"]
INPUT = "données/in.jsonl"
REASON = "not JSON: \x1b[31m\x7f\u009b\u202e"
EXTRA = {"score": 0.1, "big": 2**63 - 1, "text": 'a\u2028b\n\0"1.50000"\\', "list": [1e300, -0.0]}


def _targets(random, tokens, positions, vocab, top, store):
    """Every other token is made likely, so that some are among the top entries and some not."""
    logits = 3 * random.standard_normal((len(positions), vocab))
    logits[np.arange(len(positions))[::2], tokens[positions[::2]]] = 12
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    targets = {
        "position": positions.astype("i4"),
        "logprob": logprobs[np.arange(len(positions)), tokens[positions]].astype("f4"),
        "entropy": -(np.exp(logprobs) * logprobs).sum(axis=1).astype("f4"),
    }
    if top == "all":
        return targets | {"logprobs": logprobs.astype(store)}
    order = np.argsort(-logprobs, axis=1)
    ranked = np.take_along_axis(logprobs, order, axis=1)
    return targets | {
        "tail_logprob": np.logaddexp.reduce(ranked[:, top:], axis=1).astype("f4"),
        "top_ids": order[:, :top].astype("i4"),
        "top_logprobs": ranked[:, :top].astype(store),
    }


def _packed(targets):
    fields = {"position": 0, "logprob": 0, "entropy": 0, "tail_logprob": 0}
    fields["tail_logprob"] = np.zeros_like(targets["entropy"])
    fields |= targets
    record_type = np.dtype([(name, v.dtype, v.shape[1:]) for name, v in fields.items()], align=True)
    packed = np.zeros(len(targets["position"]), record_type)
    for name, values in fields.items():
        packed[name] = values
    return packed.tobytes()


def _rows(random, record, length, vocab, top, store):
    """By the record's remainder of 4: scored, generated twice, a reject, and scored but cut."""
    for sample, finish in enumerate(
        [["scored"], ["stop", "length"], [], ["truncated"]][record % 4]
    ):
        tokens = random.integers(vocab, size=length, dtype="i4")
        details = {"id": None, "file": INPUT, "line": record + 1, "finish": finish, "extra": {}}
        if record % 4 == 1:
            details |= {"id": f"r{record}\x1b", "text": "é", "messages": [], "extra": EXTRA}
        targets = _targets(random, tokens, np.arange(2, length), vocab, top, store)
        yield Row(record, sample, 2, details, tokens, targets)


def _manifest(edges, vocab, top, store, changes):
    parts = [
        {"record_start": start, "record_end": end, "file": 0, "offset": start, "line": start + 1}
        | {"hash": "0" * 16}
        for start, end in pairwise(edges)
    ]
    manifest = {
        "format": "llmbatch",
        "format_version": 1,
        "date": "2026-01-31T23:59:59Z",
        "inputs": [{"path": INPUT, "records": edges[-1]}],
        "model": {"path": "no-such-model", "dummy": False},
        "tokenizer": None,
        "settings": {},
        "vocab_size": vocab,
        "logprobs": top,
        "store": store,
        "mass": 1,
        "draws": 0,
        "kd_temperatures": [],
        "tensor_parallel_size": 1,
        "shard_count": 1,
        "first_task": 0,
        "task_step": 0,
        "parts": parts,
    } | changes
    return manifest | {"job_id": derive_job_id(manifest)}


def job_id_of(folder):
    return json.loads(Path(folder, "manifest.json").read_text())["job_id"]


def write_output(
    folder, edges=(0, 4, 8, 10), length=8, vocab=50, top=5, store="float16", threads=1, **manifest
):
    """Writes the folder, and returns the rows that it must hold. Other `settings` make it another
    job's."""
    random = np.random.default_rng(0)
    rows, lines = [], []
    for record in range(edges[-1]):
        own = list(_rows(random, record, length, vocab, top, store))
        rows += own
        lines += [
            row.json
            | {"record": record, "sample": row.sample, "prompt_length": row.prompt_length}
            | {"tokens": row.tokens.tolist(), "target_count": length - 2}
            | {"sample_count": len(own)}
            | {"finish": FINISHES.index(row.json["finish"])}
            for row in own
        ] or [{"record": record, "reason": REASON}]
    given = [Path(f"{folder}.{name}") for name in ("manifest", "rows", "targets")]
    given[0].write_text(json.dumps(_manifest(edges, vocab, top, store, manifest)))
    write_jsonl(given[1], lines)
    given[2].write_bytes(b"".join(_packed(row.targets) for row in rows))
    run([tool("write_parts"), folder, threads, *given])
    return rows
