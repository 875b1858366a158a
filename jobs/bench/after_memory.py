"""Prints the peak memory and CPU time that --after takes to match an input with many old rows.

The old folder is one real part of a tiny model, copied with other prompts. `prepare` then finds
that each prompt lacks one more completion.
"""

import argparse
import json
import resource
import shutil
import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zstandard
from numpy.typing import NDArray

from common import job_files, whole_job
from common.workloads import TINY, Workload

sys.path.insert(0, str(job_files.ROOT / "src/python"))
from llmbatch._manifest import derive_checksum, derive_job_id

PART_RECORDS, COMPLETIONS, PROMPT = 2048, 16, 8
PART_ROWS = PART_RECORDS * COMPLETIONS


def overwrite(dataset: h5py.Dataset, values: NDArray[Any]) -> None:
    """As llmbatch stores them: whole chunks, shuffled, in zstd frames with a checksum."""
    (size,) = dataset.chunks
    padded = np.pad(values.astype(dataset.dtype), (0, -len(values) % size))
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    for start in range(0, len(padded), size):
        planes = padded[start : start + size].view(np.uint8).reshape(size, -1).T
        dataset.id.write_direct_chunk((start,), compressor.compress(planes.tobytes()))


def grow_manifest(manifest: dict[str, Any], parts: int) -> None:
    manifest["inputs"][0]["records"] = parts * PART_RECORDS
    manifest["parts"] = [
        manifest["parts"][0]
        | {"record_start": start, "record_end": start + PART_RECORDS, "offset": start}
        for start in range(0, parts * PART_RECORDS, PART_RECORDS)
    ]
    manifest["job_id"] = derive_job_id(manifest)
    manifest["checksum"] = derive_checksum(manifest)


def write_old(seed: Path, old: Path, prompts_path: Path, parts: int) -> None:
    manifest = json.loads((seed / "manifest.json").read_text())
    grow_manifest(manifest, parts)
    old.mkdir()
    (old / "manifest.json").write_text(json.dumps(manifest))
    random = np.random.default_rng(0)
    with prompts_path.open("w") as file:
        for number, edges in enumerate(manifest["parts"]):
            prompts = random.integers(TINY.vocab, size=(PART_RECORDS, PROMPT))
            file.writelines(f'{{"prompt_token_ids": {ids}}}\n' for ids in prompts.tolist())
            copy = shutil.copy(seed / "part-000000.h5", old / f"part-{number:06}.h5")
            with h5py.File(copy, "r+") as part:
                part.attrs.modify("job_id", np.bytes_(manifest["job_id"]))
                for name in ("record_start", "record_end"):
                    part.attrs.modify(name, edges[name])
                records = edges["record_start"] + np.arange(PART_RECORDS)
                overwrite(part["rows/record"], records.repeat(COMPLETIONS))
                rows = np.pad(prompts, ((0, 0), (0, 1))).repeat(COMPLETIONS, axis=0)
                overwrite(part["tokens/id"], rows.ravel())


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="build/llmbatch")
    parser.add_argument("--rows", type=int, nargs="+", default=[2_000_000, 20_000_000])
    arguments = parser.parse_args()
    with job_files.written(Workload(PART_RECORDS, PROMPT, 1, TINY)) as job:
        seed, old, new = (job.folder / name for name in ("seed", "old", "new"))
        flags = [*job.arguments, "--device=cpu", "--logprobs=1", "--ignore-eos", "--threads=1"]
        first = [f"-n{COMPLETIONS}", f"--part-rows={PART_RECORDS}", f"--output={seed}"]
        whole_job.run(arguments.program, *flags, *first)
        for rows in arguments.rows:
            parts = -(-rows // PART_ROWS)
            write_old(seed, old, job.folder / "rows.jsonl", parts)
            second = [f"-n{COMPLETIONS + 1}", f"--after={old}", f"--output={new}"]
            start = children_seconds()
            log, gibibytes = whole_job.run_watched(arguments.program, "prepare", *flags, *second)
            if f"and {parts * PART_RECORDS:,} are to be made" not in log:
                raise RuntimeError(f"each prompt should lack one row:\n{log}")
            seconds = children_seconds() - start
            print(f"{parts * PART_ROWS:,} old rows: {1024 * gibibytes:.0f} MiB, {seconds:.1f} s")
            shutil.rmtree(old)
            shutil.rmtree(new)


if __name__ == "__main__":
    main()
