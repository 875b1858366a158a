"""Times `llmbatch serve` on one GPU: its binary route beside the batch job, and its completions
route beside vLLM's server, or beside vLLM's in-process engine if that server cannot be run.

All sides score the same rows with the best 64 logprobs. A server is timed warm, from the first
request to the last byte of the last reply. Each client is a process that waits for one reply before
it sends its next request, and parses none while it is timed. Each run also gives the CPU time of
both ends, to show that neither is the limit. Options after -- go to llmbatch.
"""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Iterator
from dataclasses import replace
from http import HTTPStatus
from multiprocessing.pool import Pool
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from common import job_files, whole_job
from common.job_files import Job
from common.results import Figures, Report, Run, ratios, runs_of, with_spread
from common.server import ROUTES, Route, Rows, Server, serving
from common.workloads import LLAMA_3_8B, QWEN3_06B, TINY, Workload
from peers import vllm_peer

SHAPES = {
    "llama-3-8b": LLAMA_3_8B,
    "qwen3-0.6b": QWEN3_06B,
    "tiny": replace(TINY, vocab=LLAMA_3_8B.vocab),  # for a CPU, with replies of the real size
}
WORKLOAD, VLLM_SERVER = "serving", "vllm-server"
NOTES = {
    "rate": "{:,.0f} tokens/s",
    "gpu_busy": "GPU {:.0%} busy",
    "server_microseconds": "{:.2f} us of CPU a token in the server's connections",
    "client_microseconds": "{:.2f} us of CPU a token in the clients",
}
# A side, what it is set against, and the ratio that it is meant to reach.
COMPARISONS = [
    ("binary", "job", 0.9),
    ("completions", VLLM_SERVER, 1.5),
    ("completions", "vllm", 1.5),
]


class Sent(NamedTuple):
    start: float
    end: float
    cpu_seconds: float
    targets: int  # 0 unless they were counted


def send(server: Server, route: Route, bodies: list[bytes], counts: bool) -> Sent:
    """One client's work."""
    start, busy, targets = time.monotonic(), time.process_time(), 0
    for body in bodies:
        status, reply = server.ask(route.path, body)
        if status != HTTPStatus.OK:
            raise RuntimeError(f"{route.path} gave {status}: {reply[:1000]!r}")
        targets += route.count_targets(reply) if counts else 0
    return Sent(start, time.monotonic(), time.process_time() - busy, targets)


def rows_of(workload: Workload, seed: int) -> Rows:
    return [record["input_ids"] for record, _ in job_files.token_records(workload, Random(seed))]


class Clients:
    def __init__(self, pool: Pool, count: int, request_rows: int) -> None:
        self.pool, self.count, self.request_rows = pool, count, request_rows

    def warm_up(self, server: Server, route: Route, workload: Workload) -> None:
        """Also checks that a reply holds all that was asked for."""
        rows = rows_of(replace(workload, rows=self.count), vllm_peer.WARM_UP_SEED)
        orders = [(server, route, [route.encode([row])], True) for row in rows]
        targets = sum(sent.targets for sent in self.pool.starmap(send, orders, 1))
        if targets != sum(len(row) - 1 for row in rows):
            raise RuntimeError(f"{route.path} gave {targets} targets, which is not the workload")

    def load(self, server: Server, route: Route, rows: Rows) -> Figures:
        step, tokens = self.request_rows, sum(map(len, rows))
        bodies = [route.encode(rows[first : first + step]) for first in range(0, len(rows), step)]
        shares = (bodies[client :: self.count] for client in range(min(self.count, len(bodies))))
        with whole_job.gpu_activity() as samples:
            sent = self.pool.starmap(send, [(server, route, own, False) for own in shares], 1)
            ended = time.time()
        seconds = max(own.end for own in sent) - min(own.start for own in sent)
        busy = sum(own.cpu_seconds for own in sent)
        figures = {"rate": tokens / seconds, "client_microseconds": 1e6 * busy / tokens}
        return figures | whole_job.busy_share(samples, ended, seconds)

    def measure(self, server: Server, route: str, side: str, workload: Workload) -> Iterator[Run]:
        self.warm_up(server, ROUTES[route], workload)
        for repeat in range(workload.runs):
            before = server.connection_seconds()
            figures = self.load(server, ROUTES[route], rows_of(workload, repeat))
            if side != VLLM_SERVER:
                busy = server.connection_seconds() - before
                figures["server_microseconds"] = 1e6 * busy / workload.tokens
            notes = (note.format(figures[key]) for key, note in NOTES.items() if key in figures)
            print(f"{side}, run {repeat + 1}: {', '.join(notes)}", flush=True)
            yield Run(WORKLOAD, side, repeat, figures)


def time_llmbatch(
    job: Job, clients: Clients, program: Path, options: list[str], routes: list[str]
) -> list[Run]:
    workload, runs = job.workload, []
    model = job.folder if workload.stored else None
    for repeat in range(workload.runs):
        with job_files.written(replace(workload, stored=False), repeat, model) as own:
            runs.append(Run(WORKLOAD, "job", repeat, whole_job.measure(program, own, options)))
    with serving([str(program), "serve", *job.arguments[:-1], *options]) as server:
        for route in routes:
            runs += clients.measure(server, route, route, workload)
    return runs


def vllm_command(python: str, settings: dict[str, Any]) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    model = flags.pop("--model")
    words = [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
    return [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *words]


def time_vllm(job: Job, clients: Clients, python: str, report: Report) -> None:
    workload = job.workload
    settings = vllm_peer.settings(workload.setup, [workload], card_bytes=0)
    settings["model"] = str(job.folder)
    # Its front end makes Python objects of each logprob, and is then slower than its GPU. So it
    # gets a process on every core, but one for its engine and one for the clients.
    processes = max(min(clients.count, len(os.sched_getaffinity(0)) - 2), 1)
    own = settings | {"api_server_count": processes, "disable_log_stats": True}
    try:
        with serving(vllm_command(python, own), vllm_peer.ENVIRONMENT | os.environ) as server:
            report.runs += list(clients.measure(server, "completions", VLLM_SERVER, workload))
            report.vllm.append(json.loads(server.ask("/version")[1]) | {"settings": own})
    except RuntimeError:
        traceback.print_exc()
        print("vLLM's server could not be run, so its engine is timed in process", flush=True)
        vllm_peer.measure(python, settings, {WORKLOAD: workload}, {}, report)


def print_rates(runs: list[Run]) -> None:
    for side in dict.fromkeys(run.name for run in runs):
        rates = [run.figures["rate"] for run in runs_of(runs, WORKLOAD, side)]
        print(f"{side:12} {with_spread(rates, ',.0f')} tokens/s")
    for over, under, aim in COMPARISONS:
        if found := ratios(runs, WORKLOAD, over, under):
            print(f"{over} over {under}: {with_spread(found, '.3f')}; the aim is {aim}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", type=Path, default=Path("build/llmbatch"), help="default: %(default)s")
    add("--shape", choices=SHAPES, default="llama-3-8b", help="default: %(default)s")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="default: %(default)s")
    add("--rows", type=int, default=512, help="of 1,024 tokens; default: %(default)s")
    add("--clients", type=int, default=16, help="default: %(default)s")
    add("--request-rows", type=int, default=4, help="default: %(default)s")
    add("--route", choices=ROUTES, help="of llmbatch; default: both")
    add("--repeats", type=int, default=3, help="default: %(default)s")
    add("--vllm-python", help="the Python that has vLLM; without it, vLLM is no peer")
    add("--json", type=Path, default=Path("build/serving.json"), help="default: %(default)s")
    add("--dry-run", action="store_true", help="tiny sizes on the CPU; the figures mean nothing")
    add("options", nargs="*", help="for llmbatch")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    python, device = arguments.vllm_python, "cpu" if arguments.dry_run else arguments.device
    os.environ["CUDA_VISIBLE_DEVICES"] = (
        "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    )
    # A GPU's speed depends on the values that it multiplies, so both engines read one checkpoint.
    workload = Workload(
        arguments.rows,
        1024,
        shape=SHAPES[arguments.shape],
        stored=bool(python),
        runs=arguments.repeats,
    )
    if arguments.dry_run:
        workload = workload.shrunk()
    report = Report(device, arguments.options)
    with Pool(arguments.clients) as pool, job_files.written(workload) as job:
        clients = Clients(pool, arguments.clients, arguments.request_rows)
        routes = [arguments.route] if arguments.route else list(ROUTES)
        options = [f"--device={device}", *arguments.options]
        report.runs += time_llmbatch(job, clients, arguments.program.resolve(), options, routes)
        if python:
            time_vllm(job, clients, python, report)
    print_rates(report.runs)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    report.save(arguments.json)
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
