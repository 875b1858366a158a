"""Times reading and tokenising on one core: `llmbatch plan` beside the `tokenizers` library.

Rates are in tokens per second of CPU time, less the time to load, and are the best of three runs.
Without --inputs, the text is this machine's own: Python's library, and programs' translations.
"""

import argparse
import json
import os
import re
import resource
import sysconfig
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from random import Random

from tokenizers import Tokenizer

from common.whole_job import run
from common.workloads import WORKLOADS

RUNS = 3
ROW_CHARACTERS = 2000
MOST_ROWS = 5000


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="+", type=Path, help="folders with a tokenizer.json")
    add("--inputs", nargs="+", type=Path, help='JSON Lines files of {"text": ...}')
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    return parser.parse_args()


def python_library() -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py")):
        if "site-packages" not in path.parts:
            yield path.read_text("utf-8", "ignore")


def translations() -> Iterator[str]:
    """A catalogue ends in its translated strings, which follow the header's last line."""
    for path in sorted(Path("/usr/share/locale").glob("*/LC_MESSAGES/*.mo")):
        text = path.read_text("utf-8", "ignore").rpartition("Content-Transfer-Encoding")[2]
        yield re.sub("\0+", " ", text.partition("\0")[2])


def write_rows(path: Path, texts: Iterable[str]) -> Path:
    """No text comes twice, which would flatter the caches."""
    rows = sorted(
        {
            text[end - ROW_CHARACTERS : end]
            for text in texts
            for end in range(ROW_CHARACTERS, len(text), ROW_CHARACTERS)
        }
    )
    chosen = Random(0).sample(rows, min(len(rows), MOST_ROWS))
    lines = (json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in chosen)
    path.write_text("".join(lines), "utf-8")
    return path


def children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_llmbatch(program: Path, folder: Path, *arguments: str) -> tuple[float, int]:
    start = children_seconds()
    printed = run(str(program), "plan", "--json", f"--model={folder}", *arguments)
    report, _ = json.JSONDecoder().raw_decode(printed[printed.index("{\n") :])
    return children_seconds() - start, report["tokens"]


def time_library(folder: Path, rows: Path) -> tuple[float, int]:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    start = time.process_time()
    with rows.open("rb") as file:
        texts = [json.loads(line)["text"] for line in file]
    tokens = sum(map(len, tokenizer.encode_batch_fast(texts)))
    return time.process_time() - start, tokens


def compare(program: Path, folder: Path, rows: Path) -> str:
    load, _ = min(time_llmbatch(program, folder, "--limit=1", str(rows)) for _ in range(RUNS))
    whole, tokens = min(time_llmbatch(program, folder, str(rows)) for _ in range(RUNS))
    theirs, their_tokens = min(time_library(folder, rows) for _ in range(RUNS))
    if tokens != their_tokens:
        raise RuntimeError(f"llmbatch counts {tokens} tokens in {rows}, tokenizers {their_tokens}")
    ours = whole - load
    rates = f"{tokens / ours:12,.0f}{tokens / theirs:12,.0f}"
    return f"{tokens:12,}{load:9.2f}{rates}{theirs / ours:7.1f}"


def main() -> None:
    arguments = parse_arguments()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    print(f"{'':32}{'tokens':>12}{'start, s':>9}{'llmbatch':>12}{'tokenizers':>12}{'ratio':>7}")
    with tempfile.TemporaryDirectory(prefix="llmbatch-bench-") as name:
        folder = Path(name)
        inputs = arguments.inputs or [
            write_rows(folder / "code.jsonl", python_library()),
            write_rows(folder / "translations.jsonl", translations()),
        ]
        # Any model will do that has room for the tokens.
        config = next(iter(WORKLOADS.values())).shape.config()
        config |= {"vocab_size": 2**19, "max_position_embeddings": 2**17}
        (folder / "config.json").write_text(json.dumps(config))
        for model in arguments.models:
            (folder / "tokenizer.json").write_bytes((model / "tokenizer.json").read_bytes())
            for rows in inputs:
                if rows.stat().st_size > 0:  # a machine may have no translations
                    figures = compare(arguments.program.resolve(), folder, rows)
                    print(f"{model.name:16.15}{rows.stem:16.15}{figures}", flush=True)


if __name__ == "__main__":
    main()
