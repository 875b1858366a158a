"""Requests to `llmbatch serve`, in NumPy arrays."""

import http.client
import json
import logging
import math
import os
import socket
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

_TYPES = {"I32": "<i4", "F32": "<f4", "F16": "<f2"}
_CONNECT_SECONDS = 10.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
# A node that dies says nothing, so the kernel is told to ask. It gives up after a minute.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_log = logging.getLogger("llmbatch")


def encode(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    """A safetensors file of 32-bit integers."""
    header, pieces, start = {}, [], 0
    for name, array in arrays.items():
        narrow = array.astype(_TYPES["I32"])
        if (narrow != array).any():
            raise ValueError(f"{name} must be whole numbers that fit in 32 bits")
        end = start + narrow.nbytes
        header[name] = {"dtype": "I32", "shape": array.shape, "data_offsets": [start, end]}
        pieces.append(narrow.tobytes())
        start = end
    text = json.dumps(header).encode()
    return b"".join([len(text).to_bytes(8, "little"), text, *pieces])


def decode(body: bytes) -> tuple[Arrays, dict[str, str]]:
    """A safetensors file's arrays, which share its bytes, and its metadata."""
    data_start = 8 + int.from_bytes(body[:8], "little")
    header = json.loads(body[8:data_start])
    metadata = header.pop("__metadata__")
    arrays = {}
    for name, entry in header.items():
        start, shape = data_start + entry["data_offsets"][0], entry["shape"]
        flat = np.frombuffer(body, _TYPES[entry["dtype"]], math.prod(shape), start)
        arrays[name] = flat.reshape(shape)
    return arrays, metadata


class Server:
    """It keeps no connection, thread or lock, so it may be shared, pickled and forked."""

    def __init__(self, address: str | os.PathLike[str], key: str | None, timeout: float) -> None:
        self._address = os.fspath(address)
        self._is_file = "://" not in self._address
        if self._is_file and isinstance(address, str) and ":" in Path(address).name:
            raise ValueError("a server's URL starts with http://; give a file's name as a Path")
        if self._is_file and Path(address).is_dir():
            raise ValueError(f"{self._address} is a folder; give a server's URL or --address-file")
        if not self._is_file and not self._address.startswith("http://"):
            raise ValueError("a server's URL starts with http://")
        in_url = "" if self._is_file else unquote(urlsplit(self._address).password or "")
        self._key = key or in_url or os.environ.get("LLMBATCH_API_KEY", "")
        if not all("!" <= character <= "~" for character in self._key):
            raise ValueError("the key must be ASCII without spaces or line ends")
        self._timeout = timeout
        self._model_hash: str | None = None

    def __str__(self) -> str:
        """Without the key."""
        return self._address if self._is_file else urlsplit(self._address).netloc.split("@")[-1]

    def score(self, request: Mapping[str, NDArray[Any]]) -> tuple[Arrays, dict[str, str]]:
        """The reply of /score, and its metadata."""
        arrays, metadata = decode(self._post_until_answered(encode(request)))
        self._model_hash = self._model_hash or metadata["model_hash"]
        if metadata["model_hash"] != self._model_hash:
            raise RuntimeError(f"the server at {self} has come back with another model")
        return arrays, metadata

    def _post_until_answered(self, body: bytes) -> bytes:
        """Scoring changes nothing in the server, so any request may be sent again."""
        deadline = time.monotonic() + self._timeout
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                status, reply = self._post(body, max(deadline - time.monotonic(), pause))
            except (OSError, http.client.HTTPException) as error:
                cause = str(error) or type(error).__name__
            else:
                if status == HTTPStatus.OK:
                    return reply
                cause = _message_of(status, reply)
                if status != HTTPStatus.SERVICE_UNAVAILABLE:
                    kind = PermissionError if status == HTTPStatus.UNAUTHORIZED else ValueError
                    raise kind(f"the server at {self} refused: {cause}")
            if time.monotonic() + pause > deadline:
                raise TimeoutError(f"no scores from {self} in {self._timeout:g} s: {cause}")
            if pause == _FIRST_PAUSE_SECONDS:
                _log.warning("waiting for the server at %s: %s", self, cause)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _post(self, body: bytes, seconds: float) -> tuple[int, bytes]:
        # The file is read each time, since the next server may be on another port or node.
        url = urlsplit(Path(self._address).read_text().strip() if self._is_file else self._address)
        if not url.hostname:
            raise OSError("there is no host in its address")
        headers = {"Content-Type": "application/octet-stream", "Connection": "close"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        wait = min(seconds, _CONNECT_SECONDS)
        with closing(http.client.HTTPConnection(url.hostname, url.port, wait)) as connection:
            connection.connect()
            _keep_alive(connection.sock)
            connection.sock.settimeout(seconds if math.isfinite(seconds) else None)
            with suppress(ConnectionError):  # a body that is too large is refused before its end
                connection.request("POST", f"{url.path.rstrip('/')}/score", body, headers)
            with connection.getresponse() as response:
                return response.status, response.read()


def _keep_alive(link: socket.socket) -> None:
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):  # macOS lacks the first
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _message_of(status: int, reply: bytes) -> str:
    try:
        return str(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return f"HTTP status {status}, from what is not llmbatch"
