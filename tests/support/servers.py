"""Starts `llmbatch serve` as a user would, and talks to it."""

import http.client
import json
import signal
import socket
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest

from llmbatch._server import decode, encode
from support.harness import PROGRAM, TIME_LIMIT, command, started
from support.small_jobs import wait_until


def skip_unless_built():
    if b"built without libmicrohttpd" in PROGRAM.read_bytes():
        pytest.skip("this build has no libmicrohttpd")


def tensors_of(records):
    """The request of /score for records with `input_ids`, and perhaps `labels` and `query_ids`."""
    positions = [
        [p for p, label in enumerate(r.get("labels", r["input_ids"])) if p > 0 and label != -100]
        for r in records
    ]
    tensors = {
        "input_ids": np.array([token for r in records for token in r["input_ids"]]),
        "token_start": np.cumsum([0, *(len(r["input_ids"]) for r in records)]),
        "position": np.array([p for own in positions for p in own]),
        "target_start": np.cumsum([0, *map(len, positions)]),
    }
    if "query_ids" in records[0]:
        tensors["query_ids"] = np.concatenate([r["query_ids"] for r in records])
    return tensors


def request_bytes(path, body):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return (
        f"POST {path} HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


class Served:
    def __init__(self, process, address_file, log_file):
        self.process, self.address_file, self._log_file = process, address_file, log_file
        self.url = address_file.read_text().strip()
        self.host, self.port = urlsplit(self.url).hostname, urlsplit(self.url).port

    def log(self):
        return self._log_file.read_text()

    def connect(self):
        return socket.create_connection((self.host, self.port), TIME_LIMIT)

    def ask(self, path, body=None, headers=None):
        """The status and the body. It is a POST if there is a body."""
        sent = json.dumps(body).encode() if isinstance(body, dict | list) else body
        with closing(http.client.HTTPConnection(self.host, self.port, TIME_LIMIT)) as connection:
            connection.request("GET" if body is None else "POST", path, sent, headers or {})
            reply = connection.getresponse()
            return reply.status, reply.read()

    def json(self, path, body=None, *, status=200, headers=None):
        got, reply = self.ask(path, body, headers)
        assert got == status, reply
        return json.loads(reply)

    def refusal(self, path, body, status=400, headers=None):
        return self.json(path, body, status=status, headers=headers)["error"]["message"]

    def score(self, records):
        """Each record's targets, as a part has them."""
        request = tensors_of(records)
        status, reply = self.ask("/score", encode(request))
        assert status == 200, reply
        columns = decode(reply)[0] | {"position": request["position"].astype(np.int32)}
        edges = request["target_start"]
        return [
            {name: values[edges[r] : edges[r + 1]] for name, values in columns.items()}
            for r in range(len(records))
        ]

    def wait_for(self, name, condition):
        return wait_until(lambda: condition(self.json("/stats")[name]), f"a change of {name}")


@contextmanager
def serving(*arguments, address_file=None, status=0, env=None, **launch):
    """A server on loopback. If it has not ended by then, TERM ends it. It must give `status`."""
    skip_unless_built()
    with tempfile.TemporaryDirectory() as folder:
        address_file = Path(address_file or f"{folder}/address")
        address_file.unlink(missing_ok=True)
        log_file = Path(folder, "log")
        words = command("serve", "--port=0", "--address-file", address_file, *arguments, **launch)
        with log_file.open("w") as log, started(words, env=env, stderr=log) as process:
            wait_until(lambda: address_file.exists() or process.poll() is not None, "the server")
            assert process.poll() is None, log_file.read_text()
            yield Served(process, address_file, log_file)
            # mpirun kills its ranks a second after a TERM, and only passes USR1 on.
            process.send_signal(signal.SIGUSR1 if launch.get("ranks") else signal.SIGTERM)
            assert process.wait(TIME_LIMIT) == status, log_file.read_text()


def assert_same_bits(served, stored):
    """`served` is from Served.score(), and `stored` from read_rows()."""
    assert stored
    for targets, row in zip(served, stored, strict=True):
        assert targets.keys() == row.targets.keys() - {"query_ids"}
        for name, values in targets.items():
            expected = row.targets[name]
            assert (values.dtype, values.shape) == (expected.dtype, expected.shape), name
            assert values.tobytes() == expected.tobytes(), f"record {row.record}: {name}"
