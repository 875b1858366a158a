"""Loads `llmbatch serve` with good requests, bad ones and dropped connections, and prints what it
holds as time goes on. Every good reply must have the bits that its rows got from the idle server.

The model is the bundled teacher. Options after -- go to llmbatch, and may name another.
"""

import argparse
import json
import re
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from random import Random

from common.job_files import ROOT
from common.server import HOST, ROUTES, Route, Server, serving

IDS = range(3, 900)  # which any model has
REQUESTS, SAMPLES = 24, 10  # different ones, for each route; lines of the table
MAX_REQUEST_BYTES = 1 << 20


class Client:
    """Each of its deeds takes a route, a good body and that body's scores."""

    def __init__(self, server: Server, seed: int) -> None:
        self.server, self.random = server, Random(seed)

    def score(self, route: Route, body: bytes, scores: bytes) -> None:
        if scores_of(self.server, route, body) != scores:
            raise RuntimeError(f"a reply of {route.path} has changed under load")

    def send_cut_body(self, route: Route, body: bytes, _: bytes) -> None:
        status = self.server.ask(route.path, body[: self.random.randrange(len(body))])[0]
        if status != HTTPStatus.BAD_REQUEST:
            raise RuntimeError(f"a cut body got {status} from {route.path}")

    def send_damaged_body(self, route: Route, body: bytes, _: bytes) -> None:
        """It may still be a good one."""
        damaged = bytearray(body)
        damaged[self.random.randrange(len(body))] = self.random.randrange(256)
        status = self.server.ask(route.path, bytes(damaged))[0]
        if status not in (HTTPStatus.OK, HTTPStatus.BAD_REQUEST):
            raise RuntimeError(f"a damaged body got {status} from {route.path}")

    def send_too_much(self, route: Route, *_: bytes) -> None:
        with suppress(ConnectionError):
            self._hang_up(request_of(route, bytes(MAX_REQUEST_BYTES + 1)))

    def leave_while_sending(self, route: Route, body: bytes, _: bytes) -> None:
        request = request_of(route, body)
        self._hang_up(request[: self.random.randrange(len(request))])

    def leave_while_waiting(self, route: Route, body: bytes, _: bytes) -> None:
        self._hang_up(request_of(route, body), wait=self.random.uniform(0, 0.05))

    def leave_while_reading(self, route: Route, body: bytes, _: bytes) -> None:
        self._hang_up(request_of(route, body), reads=True)

    def _hang_up(self, sent: bytes, *, wait: float = 0, reads: bool = False) -> None:
        """Half of the time with a reset, as when a process is killed."""
        with socket.create_connection((HOST, self.server.port)) as link:
            linger = struct.pack("ii", self.random.randrange(2), 0)
            link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            link.sendall(sent)
            time.sleep(wait)
            if reads:
                link.recv(1000)


DEEDS: list[Callable[[Client, Route, bytes, bytes], None]] = [
    *[Client.score] * 3,
    Client.send_cut_body,
    Client.send_damaged_body,
    Client.send_too_much,
    Client.leave_while_sending,
    Client.leave_while_waiting,
    Client.leave_while_reading,
]


def request_of(route: Route, body: bytes) -> bytes:
    head = f"POST {route.path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


def scores_of(server: Server, route: Route, body: bytes) -> bytes:
    """A reply, less the number and the time with which a completion starts."""
    status, reply = server.ask(route.path, body)
    if status != HTTPStatus.OK:
        raise RuntimeError(f"{route.path} gave {status}: {reply!r}")
    return re.sub(rb'\A\{"id":.*?"usage"', b"", reply)


def good_requests(server: Server, longest: int) -> list[tuple[Route, bytes, bytes]]:
    random, requests = Random(0), []
    for route in [*ROUTES.values()] * REQUESTS:
        lengths = random.choices(range(2, longest + 1), k=random.randint(1, 4))
        body = route.encode([random.choices(IDS, k=length) for length in lengths])
        requests.append((route, body, scores_of(server, route, body)))
    return requests


def print_holdings(server: Server, when: str) -> None:
    process = Path(f"/proc/{server.pid}")
    status = dict(re.findall(r"(\w+):\s*(\d+)", (process / "status").read_text()))
    counts = json.loads(server.ask("/stats")[1])
    print(
        f"{when:>8}{int(status['VmRSS']) / 1024:14.1f}{status['Threads']:>9}"
        f"{len(list((process / 'fd').iterdir())):7}{counts['queued_tokens']:15,}"
        f"{counts['targets']:16,}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--program", default="build/llmbatch", help="default: %(default)s")
    add("--seconds", type=float, default=600, help="default: %(default)s")
    add("--clients", type=int, default=16, help="default: %(default)s")
    add("--longest-row", type=int, default=1024, help="default: %(default)s")
    add("--pause", type=float, default=0, help="a client's mean rest in seconds; default: none")
    add("options", nargs="*", help="for llmbatch")
    arguments = parser.parse_args()
    command = [arguments.program, "serve", f"--model={ROOT}/jobs/demo/teacher"]
    command += [f"--max-request-bytes={MAX_REQUEST_BYTES}", *arguments.options]

    with serving(command) as server, ThreadPoolExecutor(arguments.clients) as pool:
        requests = good_requests(server, arguments.longest_row)
        start = time.monotonic()

        def keep_on(seed: int) -> Counter[str]:
            client, done = Client(server, seed), Counter[str]()
            while time.monotonic() - start < arguments.seconds:
                deed = client.random.choice(DEEDS)
                deed(client, *client.random.choice(requests))
                done[deed.__name__.replace("_", " ")] += 1
                time.sleep(client.random.uniform(0, 2 * arguments.pause))
            return done

        print(f"{'seconds':>8}  resident MiB  threads  files  queued tokens  targets scored")
        print_holdings(server, "before")
        clients = [pool.submit(keep_on, seed) for seed in range(arguments.clients)]
        for sample in range(1, SAMPLES + 1):
            due = arguments.seconds * sample / SAMPLES
            time.sleep(max(start + due - time.monotonic(), 0))
            print_holdings(server, f"{due:.0f}")
        done = sum((client.result() for client in clients), Counter[str]())
        while json.loads(server.ask("/stats")[1])["queued_tokens"] > 0:
            time.sleep(0.1)
        print_holdings(server, "after")
    print(", ".join(f"{name}: {count:,}" for name, count in done.most_common()))


if __name__ == "__main__":
    main()
