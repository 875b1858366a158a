"""Starts a scoring server on loopback, and speaks its two main routes."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from common.workloads import TOP_COUNT

HOST = "127.0.0.1"
PATIENCE_SECONDS = 900  # vLLM compiles for minutes as it starts

Rows = list[list[int]]


class Server(NamedTuple):
    port: int
    pid: int

    def ask(self, path: str, body: bytes | None = None) -> tuple[int, bytes]:
        with closing(http.client.HTTPConnection(HOST, self.port, PATIENCE_SECONDS)) as connection:
            headers = {"Content-Type": "application/json"} if path.startswith("/v1") else {}
            connection.request("GET" if body is None else "POST", path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.read()

    def is_ready(self) -> bool:
        with suppress(ConnectionError):
            return self.ask("/health")[0] == HTTPStatus.OK
        return False

    def connection_seconds(self) -> float:
        """llmbatch's CPU time for HTTP and the routes: that of its threads that have ended, since
        each connection has its own."""
        process = Path(f"/proc/{self.pid}")
        return cpu_seconds(process) - sum(map(cpu_seconds, (process / "task").iterdir()))


def cpu_seconds(task: Path) -> float:
    with suppress(FileNotFoundError, ProcessLookupError):  # a thread that has just ended
        user, system = (task / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
    return 0


class Route(NamedTuple):
    path: str
    encode: Callable[[Rows], bytes]
    count_targets: Callable[[bytes], int]  # in a reply, those with at least TOP_COUNT entries


def encode_tensors(rows: Rows) -> bytes:
    """Every token but a row's first is a target."""
    arrays = {
        "input_ids": np.concatenate(rows),
        "token_start": np.cumsum([0, *map(len, rows)]),
        "position": np.concatenate([np.arange(1, len(row)) for row in rows]),
        "target_start": np.cumsum([0, *(len(row) - 1 for row in rows)]),
    }
    return safetensors.numpy.save({name: own.astype(np.int32) for name, own in arrays.items()})


def count_in_tensors(reply: bytes) -> int:
    logprobs = safetensors.numpy.load(reply)["top_logprobs"]
    return int((np.isfinite(logprobs).sum(1) >= TOP_COUNT).sum())


def encode_completion(rows: Rows) -> bytes:
    """As TRL's client does."""
    asked = {"prompt": rows, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": TOP_COUNT}
    return json.dumps(asked).encode()


def count_in_completion(reply: bytes) -> int:
    rows = (choice["prompt_logprobs"][1:] for choice in json.loads(reply)["choices"])
    return sum(len(entries) >= TOP_COUNT for row in rows for entries in row)


ROUTES = {
    "binary": Route("/score", encode_tensors, count_in_tensors),
    "completions": Route("/v1/completions", encode_completion, count_in_completion),
}


@contextmanager
def serving(command: list[str], env: dict[str, str] | None = None) -> Iterator[Server]:
    """The command is llmbatch's or vLLM's, which both take --host and --port."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command, f"--host={HOST}", f"--port={port}"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=env) as process,
    ):
        server, deadline = Server(port, process.pid), time.monotonic() + PATIENCE_SECONDS
        try:
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{command[0]} did not begin to serve")
                time.sleep(0.05)
            yield server
        except Exception as error:
            log.seek(0)
            raise RuntimeError(f"{error}; the server said:\n{log.read()}") from error
        finally:
            process.terminate()
