"""How `llmbatch serve` starts, bounds its clients and ends."""

import base64
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from llmbatch._server import Server
from support.checkpoints import random_tokens, write_checkpoint
from support.harness import llmbatch, tool
from support.servers import request_bytes, serving, skip_unless_built, tensors_of
from support.small_jobs import gpus, only_error, rank_processes, wait_until

KEY = "sesame-0pen"
STEP_TOKENS = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    skip_unless_built()
    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama3")


def rows(count, length=STEP_TOKENS + 1):
    return [{"input_ids": random_tokens(length, seed)} for seed in range(count)]


def completion(records, top=1):
    return {"prompt": [record["input_ids"] for record in records], "prompt_logprobs": top}


def serving_slowly(model, *options, **launch):
    """Each step takes a quarter of a second."""
    options = ["--model", model, f"--max-num-batched-tokens={STEP_TOKENS}", *options]
    return serving(*options, program=tool("mock_gpus"), env=gpus(1, "slow"), **launch)


def is_dropped(link):
    """Reads to the end, and says whether that came before a whole reply."""
    received = b""
    try:
        while piece := link.recv(1 << 20):
            received += piece
    except ConnectionResetError:
        return True
    return not received.endswith(b"\r\n0\r\n\r\n")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--host=0.0.0.0"], "needs a key"),
        (["--logprobs=all"], "--logprobs K"),
        (["--max-tokens=5"], "not an option of `llmbatch serve`"),
        ([f"--api-key={KEY}\n"], "without spaces or line ends"),
        ([f"--api_key={KEY}"], "it is spelt --api-key"),
        ([KEY], "takes only options"),
        ([f"--api-key {KEY}"], "the value of --api-key must follow"),
        (["--served-model-name", f"--api-key={KEY}"], "--served-model-name needs a value"),
        (["--config=notes.txt"], "line 1: not valid JSON"),
        (["--address-file=absent/address"], "cannot write absent/address"),
        (["--address-file=notes.txt"], "holds no address"),
    ],
)
def test_a_launch_that_cannot_work_is_refused(model, options, words):
    notes = Path("notes.txt")
    notes.write_text(mine := f'{{"api_key" "{KEY}"}}')
    stderr = llmbatch("serve", "--model", model, "--port=0", *options, status=2).stderr
    assert words in only_error(stderr)
    assert KEY not in stderr
    assert notes.read_text() == mine


def test_a_second_server_on_the_port_leaves_the_first_alone(model):
    with serving("--model", model, address_file="address") as first:
        assert first.host == "127.0.0.1"
        again = ["--model", model, "--port", first.port, "--address-file=address"]
        assert "already in use" in only_error(llmbatch("serve", *again, status=2).stderr)
        assert first.address_file.read_text() == f"{first.url}\n"


def test_a_key_guards_all_but_health_and_is_never_shown(model):
    basic = base64.b64encode(f"anyone:{KEY}".encode()).decode()
    asked = completion(rows(1))
    with serving("--model", model, env={"LLMBATCH_API_KEY": KEY}) as server:
        for wrong in ("", "Bearer ", f"Bearer {KEY[:-1]}", f"Bearer {KEY * 2}", KEY, "Basic ???"):
            assert "key" in server.refusal("/v1/completions", asked, 401, {"Authorization": wrong})
        statuses = [server.ask(path)[0] for path in ("/health", "/v1/models", "/stats", "/x")]
        assert statuses == [200, 401, 401, 401]
        for right in (f"Bearer {KEY}", f"bearer {KEY}", f"Basic {basic}"):
            server.json("/v1/completions", asked, headers={"Authorization": right})

        request = tensors_of(rows(1))
        in_url = Server(server.url.replace("//", f"//me:{KEY}@"), None, 60)
        assert len(in_url.score(request)[0]["logprob"]) == STEP_TOKENS
        assert KEY not in str(in_url)
        with pytest.raises(PermissionError, match="missing or wrong"):
            Server(server.url, "other", 60).score(request)
        assert KEY not in server.log()


def test_a_request_past_a_limit_is_refused_at_once(model):
    limits = ["--max-request-bytes=2000", "--max-request-tokens=100", "--max-queued-tokens=110"]
    with serving_slowly(model, *limits) as server, ThreadPoolExecutor() as clients:
        assert "--max-request-tokens" in server.refusal("/v1/completions", completion(rows(6)), 413)
        with server.connect() as link:  # the body is never sent
            link.sendall(request_bytes("/score", bytes(2001))[:-2001])
            assert link.recv(1000).startswith(b"HTTP/1.1 413")
        assert "--max-request-bytes" in server.refusal("/score", iter([bytes(1500)] * 2), 413)
        with pytest.raises(ValueError, match="--max-request-bytes"):
            Server(server.url, None, 60).score({"input_ids": np.zeros(1 << 23)})

        running = clients.submit(server.score, rows(5))
        server.wait_for("queued_tokens", bool)
        assert "--max-queued-tokens" in server.refusal("/v1/completions", completion(rows(2)), 503)
        assert not running.done()
        patient = Server(server.url, None, 60).score(tensors_of(rows(2)))[0]
        assert (
            patient["logprob"][:STEP_TOKENS].tobytes() == running.result()[0]["logprob"].tobytes()
        )


def test_a_request_that_no_queue_could_hold_is_not_told_to_try_again(model):
    with serving("--model", model, "--max-queued-tokens=20") as server:
        assert "--max-queued-tokens" in server.refusal("/v1/completions", completion(rows(2)), 413)


@pytest.mark.threads
def test_requests_share_steps(model):
    with serving_slowly(model) as server, ThreadPoolExecutor(16) as clients:
        list(clients.map(lambda record: server.score([record]), rows(16, length=3)))
        counts = server.json("/stats")
        assert counts["fed_tokens"] == 32
        assert counts["steps"] <= 8


@pytest.mark.threads
def test_a_client_that_hangs_up_takes_its_rows_with_it(model):
    with serving_slowly(model) as server:
        with server.connect() as link:
            link.sendall(request_bytes("/v1/completions", completion(rows(200))))
            server.wait_for("queued_tokens", bool)
        with server.connect() as link:
            link.sendall(request_bytes("/v1/completions", completion(rows(1)))[:-5])
        server.score(rows(1))
        server.wait_for("queued_tokens", lambda tokens: tokens == 0)
        counts = server.json("/stats")
        assert (counts["requests"], counts["withdrawn_requests"]) == (2, 1)
        assert counts["rows"] < 50


def test_slow_clients_hold_up_nobody_and_are_dropped(model):
    with serving("--model", model, "--client-timeout=1", "--logprobs=256") as server:
        silent, deaf = server.connect(), server.connect()
        deaf.sendall(request_bytes("/v1/completions", completion(rows(8, 500), top=256)))
        server.wait_for("rows", lambda count: count == 8)
        trickling = server.connect()
        trickling.sendall(request_bytes("/score", bytes(10_000))[:-10_000])
        server.score(rows(1))
        with pytest.raises(ConnectionError):
            for _ in range(1000):
                trickling.sendall(b"0")
                time.sleep(0.05)
        server.wait_for("queued_tokens", lambda tokens: tokens == 0)
        assert is_dropped(silent)
        assert is_dropped(deaf)
        for link in (silent, deaf, trickling):
            link.close()


def test_neither_an_idle_server_nor_a_long_request_times_out(model):
    options = ["--client-timeout=1", "--timeout=2", "--pp=2", "--allow-shared-gpu"]
    with serving_slowly(model, *options, ranks=2) as server:
        time.sleep(2.5)
        assert len(server.score(rows(8))) == 8


@pytest.mark.threads
@pytest.mark.parametrize("ranks", [None, 2])
def test_term_lets_running_requests_finish(model, ranks):
    options = ["--allow-shared-gpu"] if ranks else []
    with serving_slowly(model, *options, ranks=ranks) as server, ThreadPoolExecutor() as clients:
        idle = server.connect()
        running = clients.submit(server.score, rows(6 * (ranks or 1)))
        server.wait_for("queued_tokens", bool)
        os.kill(rank_processes(server.process)[1] if ranks else server.process.pid, signal.SIGTERM)
        wait_until(lambda: "stopping" in server.log(), "the signal")
        assert "stopping" in server.refusal("/v1/completions", completion(rows(1)), 503)
        assert {len(row["logprob"]) for row in running.result()} == {STEP_TOKENS}
        assert server.process.wait(30) == 0
        assert "for 1 request" in server.log()
        idle.close()


def test_int_stops_it_at_once(model):
    with serving_slowly(model, status=75) as server, server.connect() as link:
        link.sendall(request_bytes("/v1/completions", completion(rows(200))))
        server.wait_for("queued_tokens", bool)
        server.process.send_signal(signal.SIGINT)
        assert is_dropped(link)
        assert "stopped by SIGINT\n" in server.log()


def test_the_client_survives_a_restart_but_not_another_model(tmp_path, model):
    request, address = tensors_of(rows(3)), tmp_path / "address"
    client = Server(address, None, 120)
    with ThreadPoolExecutor() as clients:
        with serving_slowly(model, address_file=address, status=-signal.SIGKILL) as server:
            pending = clients.submit(client.score, request)
            server.wait_for("queued_tokens", bool)
            server.process.kill()
        with serving("--model", model, address_file=address) as server:
            expected = np.concatenate([row["logprob"] for row in server.score(rows(3))])
            np.testing.assert_array_equal(pending.result()[0]["logprob"], expected)
    other = write_checkpoint(tmp_path / "other", "llama3", seed=1)
    with serving("--model", other, address_file=address), pytest.raises(RuntimeError) as raised:
        client.score(request)
    assert "another model" in str(raised.value)
    with pytest.raises(TimeoutError, match="No such file"):
        Server(tmp_path / "never", None, 0.2).score(request)
