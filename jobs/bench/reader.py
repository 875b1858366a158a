"""Times the Python package's reader on one core, beside h5py reading the same datasets whole.

Rates are in targets per second of CPU time, from the page cache, and the best of three runs.
Without --output, the model first scores the prose of Python's manual at K=64. A small output is
joined to itself until it is several times the stream's buffer. Last, it times the opening of a
job's folder of many parts.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import h5py
import hdf5plugin  # noqa: F401  (registers the zstd filter)

import llmbatch
from common.chat_prompts import TEACHER
from common.whole_job import run

RUNS = 3
TARGETS = 3_000_000
ROW_CHARACTERS = 2000
SCORED_ROWS = 128
RANDOM_ROWS = 300
BATCH_SIZE = 8
SMALL_TEACHER = Path(__file__).parent.parent / "demo/teacher"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=TEACHER, help="default: %(default)s")
    add("--output", type=Path, help="a job's folder to read; made and kept if it does not exist")
    add("--parts", type=int, default=10_000, help="to open; default: %(default)s")
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    add("options", nargs="*", help="for llmbatch, after --")
    return parser.parse_args()


def score_manual(arguments: argparse.Namespace, scratch: Path, output: Path) -> None:
    text = "".join(topics.values())
    rows = (text[n * ROW_CHARACTERS :][:ROW_CHARACTERS] for n in range(SCORED_ROWS))
    records = scratch / "manual.jsonl"
    records.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    options = [f"--model={arguments.model}", f"--part-rows={SCORED_ROWS}", *arguments.options]
    run(str(arguments.program), *options, f"--output={output}", str(records))


def read_with_h5py(folders: list[Path]) -> int:
    count = 0
    for path in (path for folder in folders for path in folder.glob("part-*.h5")):
        with h5py.File(path) as part:
            for dataset in (part["tokens/id"], *part["targets"].values()):
                dataset[:]
            count += len(part["targets/position"])
    return count


def targets_in(rows: Iterable[dict[str, list[int]]]) -> int:
    return sum(len(row["position"]) for row in rows)


def targets_in_batches(stream: llmbatch.Stream) -> int:
    return sum(int((batch["position"] >= 0).sum()) for batch in stream.batches(BATCH_SIZE))


def rate(read: Callable[[], int]) -> float:
    start = time.process_time()
    return read() / (time.process_time() - start)


def compare(output: Path) -> None:
    one = llmbatch.Dataset(output)
    targets = sum(row["target_count"] for row in one.details())
    size = sum(path.stat().st_size for path in output.glob("part-*.h5"))
    folders = [output] * -(-TARGETS // targets)
    rows = llmbatch.Dataset(folders)
    stream, picks = rows.stream(), Random(0).choices(range(len(rows)), k=RANDOM_ROWS)
    readers: dict[str, Callable[[], int]] = {
        "h5py, whole datasets": lambda: read_with_h5py(folders),
        "in record order": lambda: targets_in(rows),
        "shuffled stream": lambda: targets_in(stream),
        "the same, collated": lambda: targets_in_batches(stream),
        "random access": lambda: targets_in(rows[i] for i in picks),
    }
    print(
        f"{len(folders)} x {targets:,} targets at K={one.manifests[0]['logprobs']}; "
        f"{targets / len(one):.0f} a row, {size / targets:.0f} bytes each"
    )
    runs = [[rate(read) for read in readers.values()] for _ in range(RUNS)]
    best = [max(rates) for rates in zip(*runs, strict=True)]
    for name, speed in zip(readers, best, strict=True):
        print(f"{name:22}{speed:12,.0f} targets/s{speed / best[0]:7.2f} of h5py")


def time_opening(arguments: argparse.Namespace, scratch: Path) -> None:
    records, output = scratch / "short.jsonl", scratch / "many"
    records.write_text('{"input_ids": [3, 4]}\n' * arguments.parts)
    options = [f"--model={SMALL_TEACHER}", "--part-rows=1", *arguments.options]
    run(str(arguments.program), *options, f"--output={output}", str(records))
    for state in "finished", "unfinished":
        start = time.process_time()
        parts = len(llmbatch.Dataset(output, allow_unfinished=True))
        print(f"{parts:,} parts, {state}: {time.process_time() - start:.2f} s to open")
        (output / "_SUCCESS").unlink(missing_ok=True)


def main() -> None:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        output = arguments.output or Path(scratch, "output")
        if not output.exists():
            score_manual(arguments, Path(scratch), output)
        compare(output)
        time_opening(arguments, Path(scratch))


if __name__ == "__main__":
    main()
