"""What the store writes is what h5py and HDF5's own tools read."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from made_up_output import INPUT, REASON, job_id_of, write_output
from support.harness import (
    BUILD,
    TEACHER,
    assert_same_rows,
    h5py,
    llmbatch,
    part_paths,
    read_rejects,
    read_rows,
    run,
    write_jsonl,
)

PLUGIN = {"HDF5_PLUGIN_PATH": BUILD / "plugin"}
SHAPES = {
    "small": {},
    "float32": {"store": "float32"},
    "one entry": {"top": 1},
    "no tail": {"vocab": 5},
    "odd width": {"top": "all", "vocab": 51},
    "whole chunks": {"edges": (0, 1), "length": 2050, "vocab": 70, "top": 64},
    "many chunks": {"edges": (0, 4), "length": 1500, "vocab": 70, "top": 64, "threads": 3},
    "wider than a chunk": {"edges": (0, 2), "length": 5, "vocab": 150_000, "top": "all"},
    "rejects alone": {"edges": (0, 2, 3)},
}


def datasets(part):
    return {f"{name}/{member}": group[member] for name, group in part.items() for member in group}


@pytest.mark.threads
@pytest.mark.parametrize("shape", SHAPES)
def test_values_come_back_bit_for_bit_and_verify(shape):
    written = write_output("out", **SHAPES[shape])
    assert_same_rows(read_rows("out"), written)
    llmbatch("verify", "out", "--max-reject-fraction", 0.5)


def test_datasets_have_the_documented_types_and_filters():
    write_output("out", edges=(0, 2, 3))
    types = {
        "rows/record": "i8",
        "rows/sample": "i4",
        "rows/prompt_length": "i4",
        "rows/token_start": "i8",
        "rows/target_start": "i8",
        "rows/json": "u1",
        "tokens/id": "i4",
        "targets/position": "i4",
        "targets/logprob": "f4",
        "targets/entropy": "f4",
        "targets/top_ids": "i4",
        "targets/top_logprobs": "f2",
        "targets/tail_logprob": "f4",
        "rejects/json": "u1",
    }
    for path in part_paths("out"):
        assert path.stat().st_size < 8192
        with h5py.File(path) as part:
            assert {name: dataset.dtype for name, dataset in datasets(part).items()} == types
            for dataset in datasets(part).values():
                filters = dataset.id.get_create_plist()
                assert [filters.get_filter(i)[0] for i in range(2)] == [2, 32015]
    with h5py.File("out/part-000001.h5") as part:
        assert part["targets/top_ids"].shape == (0, 5)
        assert part["rows/token_start"][:].tolist() == [0]


def test_attributes_and_success_give_the_counts():
    write_output("out")
    with h5py.File("out/part-000001.h5") as part:
        attributes = {name: value.tolist() for name, value in part.attrs.items()}
    assert attributes.pop("version")
    assert attributes == {
        "format": b"llmbatch",
        "format_version": 1,
        "job_id": job_id_of("out").encode(),
        "record_start": 4,
        "record_end": 8,
        "vocab_size": 50,
        "kd_temperatures": [],
        "device": b"cpu",
        "tensor_parallel_size": 2,
        "row_count": 4,
        "asked_row_count": 4,
        "token_count": 32,
        "target_count": 24,
        "reject_count": 1,
    } | {f"finish_{name}": 1 for name in ("stop", "length", "scored", "truncated")}
    success = json.loads(Path("out/_SUCCESS").read_text())
    counts = [(part["rows"], part["targets"], part["rejects"]) for part in success["parts"]]
    assert counts == [(4, 24, 1), (4, 24, 1), (3, 18, 0)]
    assert read_rejects("out")[0] == {"record": 2, "file": INPUT, "line": 3, "reason": REASON}


def test_parts_record_no_times():
    write_output("out")
    with h5py.File("out/part-000000.h5") as part:
        for member in (part, *part.values(), *datasets(part).values()):
            assert h5py.h5g.get_objinfo(member.id).mtime == 0, member.name


def test_chunks_hold_a_quarter_mebibyte():
    write_output("out", **SHAPES["many chunks"])
    with h5py.File("out/part-000000.h5") as part:
        assert part["targets/top_ids"].chunks == (1024, 64)
        assert part["targets/top_logprobs"].chunks == (2048, 64)


def test_json_keeps_short_reals_and_one_line_a_row():
    write_output("out")
    with h5py.File("out/part-000000.h5") as part:
        lines = part["rows/json"][:].tobytes().decode().splitlines()
    assert len(lines) == 4
    assert '"score":0.1,' in lines[1]
    assert '"list":[1e+300,-0.0]' in lines[1]


def test_h5dump_reads_through_the_plugin():
    rows = write_output("out", **SHAPES["many chunks"])
    dump = ["h5dump", "-d", "targets/top_ids", "-b", "LE", "-o", "ids", "out/part-000000.h5"]
    run(dump, env=PLUGIN)
    expected = np.concatenate([row.targets["top_ids"] for row in rows])
    np.testing.assert_array_equal(np.fromfile("ids", "i4"), expected.ravel())


def test_h5py_reads_through_the_plugin_and_notices_damage():
    rows = write_output("out")
    script = "import h5py; print(h5py.File('out/part-000000.h5')['tokens/id'][:8].tolist())"
    read = run([sys.executable, "-c", script], env=PLUGIN)
    assert json.loads(read.stdout) == rows[0].tokens.tolist()

    path = Path("out/part-000000.h5")
    with h5py.File(path) as part:
        chunk = part["tokens/id"].id.get_chunk_info(0)
    content = bytearray(path.read_bytes())
    content[chunk.byte_offset + chunk.size // 2] ^= 1
    path.write_bytes(content)
    assert (
        "filter returned failure"
        in run([sys.executable, "-c", script], env=PLUGIN, status=1).stderr
    )


def test_finishing_opens_each_part_once_and_reads_only_its_head():
    rows = write_jsonl("in.jsonl", [{"input_ids": [3, 4]}] * 5)
    job = ["--model", TEACHER, "--device=cpu", "--part-rows=1", "-o", "out", rows]
    tracer = ["strace", "-ff", "-y", "-o", "trace", "-e", "trace=openat,pread64"]
    llmbatch(*job, wrapper=tracer)
    calls = [line for log in Path().glob("trace.*") for line in log.read_text().splitlines()]
    for path in part_paths("out"):
        own = [line.partition("(")[0] for line in calls if path.name in line]
        assert own == ["openat", "pread64"]
