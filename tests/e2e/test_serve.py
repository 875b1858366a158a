"""What `llmbatch serve` answers on each route, against the batch job."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llmbatch._server import encode
from support.checkpoints import TOKEN_COUNT, random_tokens, write_checkpoint
from support.harness import llmbatch, read_rows, write_jsonl
from support.servers import assert_same_bits, serving, tensors_of
from support.small_jobs import assert_no_fork, trace_processes

TOP = 6
POISON = 0  # a special token, which no random row has
SETTINGS = ["--device=cpu", f"--logprobs={TOP}", "--kd-temperatures=0.7,2", "--max-model-len=300"]
ROWS = [{"input_ids": random_tokens(length, length)} for length in (2, 64, 65, 200, 17)]


def answers_to_one_prompt(count, prompt_length=150):
    prompt = random_tokens(prompt_length, seed=count)
    answers = [random_tokens(3 + 5 * n, seed=n) for n in range(count)]
    return [{"input_ids": prompt + a, "labels": [-100] * len(prompt) + a} for a in answers]


RECORDS = ROWS + answers_to_one_prompt(7)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON, 0] = np.nan

    return write_checkpoint(tmp_path_factory.mktemp("model"), "llama2", edit=poison)


def stored_by_the_job(folder, model, *options):
    records = write_jsonl(folder / "rows.jsonl", RECORDS)
    llmbatch("--model", model, *SETTINGS, *options, "-o", folder / "out", records)
    return read_rows(folder / "out")


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model):
    return stored_by_the_job(tmp_path_factory.mktemp("job"), model, "--store=float32")


@pytest.fixture(scope="module")
def server(model):
    options = ["--store=float32", "--served-model-name=teacher", "--query-ids=8"]
    with serving("--model", model, *SETTINGS, *options, "--max-num-batched-tokens=96") as served:
        yield served


def test_the_binary_route_has_the_jobs_bits(server, stored):
    assert_same_bits(server.score(RECORDS), stored)


@pytest.mark.threads
@pytest.mark.parametrize(
    ("ranks", "workers", "shards", "stages"),
    [(None, 2, 1, 1), (2, 2, 1, 2), (4, 1, 2, 1)],
    ids=["replicas-in-a-rank", "replicas-of-stages-in-ranks", "shards-across-ranks"],
)
def test_so_it_has_on_any_layout_beside_other_requests(
    tmp_path, model, ranks, workers, shards, stages
):
    layout = [f"--tp={shards}", "--threads=1"]
    expected = stored_by_the_job(tmp_path, model, *layout, f"--workers-per-device={shards}")
    layout += [f"--workers-per-device={workers}", "--max-num-batched-tokens=64", "--query-ids=3"]
    layout.append(f"--pp={stages}")
    asking = [
        record | {"query_ids": row.targets["top_ids"][:, 1:3]}
        for record, row in zip(RECORDS, expected, strict=True)
    ]
    with serving("--model", model, *SETTINGS, *layout, ranks=ranks) as served:

        def check(first):
            assert_same_bits(served.score(RECORDS[first:]), expected[first:])

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(check, range(0, len(RECORDS), 3)))
        for row in served.score(asking):
            assert row["query_logprobs"].tobytes() == row["top_logprobs"][:, 1:3].tobytes()


def test_query_ids_get_the_logprobs_of_the_whole_distribution(tmp_path, server, model):
    dense = stored_by_the_job(tmp_path, model, "--logprobs=all", "--store=float32")
    for width in (3, 8):
        draw = np.random.RandomState(width)
        asked = [draw.randint(-1, TOKEN_COUNT, (len(r.targets["position"]), width)) for r in dense]
        asked[0][0, 0] = -1
        rows = server.score([r | {"query_ids": q} for r, q in zip(RECORDS, asked, strict=True)])
        for row, ids, whole in zip(rows, asked, dense, strict=True):
            expected = np.take_along_axis(whole.targets["logprobs"], ids, 1)
            np.testing.assert_array_equal(
                row["query_logprobs"], np.where(ids < 0, -np.inf, expected)
            )


def test_a_later_request_finds_its_prompt_in_the_cache(server):
    first, *others = answers_to_one_prompt(3)
    server.score([first])
    before = server.json("/stats")
    server.score(others)
    after = server.json("/stats")
    assert after["shared_tokens"] - before["shared_tokens"] == 2 * 128
    assert after["targets"] - before["targets"] == 8 + 13


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gemma4"])
def test_recurrent_state_and_windows_share_a_prompt_too(tmp_path, family):
    model = write_checkpoint(tmp_path / "model", family)
    expected = stored_by_the_job(tmp_path, model)
    with serving("--model", model, *SETTINGS, "--max-num-batched-tokens=96") as served:
        assert_same_bits(served.score(RECORDS), expected)
        assert served.json("/stats")["shared_tokens"] >= 6 * 128
        assert_same_bits(served.score(RECORDS[::-1]), expected[::-1])


def test_rows_without_targets_have_empty_scores(server, stored):
    empty = [{"input_ids": [5]}, {"input_ids": [5, 6], "labels": [-100, -100]}]
    assert [row["top_ids"].shape for row in server.score(empty)] == [(0, TOP)] * 2
    assert_same_bits(server.score([empty[0], ROWS[0], empty[1]])[1:2], stored[:1])
    reply = server.json("/v1/completions", {"prompt": [5], "prompt_logprobs": 1})
    assert reply["choices"][0]["prompt_logprobs"] == [None]


def assert_prompt_logprobs(entries, row, top):
    assert entries[0] is None
    assert len(entries) == len(row.tokens)
    for target, entry in enumerate(entries[1:]):
        token, ids = int(row.tokens[target + 1]), row.targets["top_ids"][target].tolist()
        expected = {token: (row.targets["logprob"][target], [*ids, token].index(token) + 1)}
        for place, best in enumerate(ids[:top]):
            expected[best] = (row.targets["top_logprobs"][target, place], place + 1)
        got = [(int(key), (np.float32(e["logprob"]), e["rank"])) for key, e in entry.items()]
        assert got == list(expected.items())


@pytest.mark.parametrize("top", [0, 1, TOP])
def test_completions_as_trl_asks_for_them(server, stored, top):
    name = server.json("/v1/models")["data"][0]["id"]
    asked = {"model": name, "max_tokens": 1, "temperature": 1.0, "prompt_logprobs": top}
    choices = server.json("/v1/completions", asked | {"prompt": [r["input_ids"] for r in ROWS]})
    choices = choices["choices"]
    assert [choice["index"] for choice in choices] == list(range(len(ROWS)))
    for choice, row in zip(choices, stored, strict=False):
        assert_prompt_logprobs(choice["prompt_logprobs"], row, top)
    alone = server.json("/v1/completions", asked | {"prompt": ROWS[0]["input_ids"]})
    assert alone["choices"] == choices[:1]


def test_generate_as_prime_rl_asks_for_it(server, stored):
    sampling = {"max_tokens": 1, "temperature": 1.0, "top_p": 1.0, "prompt_logprobs": 1}
    asked = {"model": "teacher", "token_ids": ROWS[3]["input_ids"], "sampling_params": sampling}
    reply = server.json("/inference/v1/generate", asked)
    assert_prompt_logprobs(reply["prompt_logprobs"], stored[3], 1)
    assert reply["choices"][0]["index"] == 0
    assert isinstance(reply["request_id"], str)


@pytest.mark.parametrize("start", [0, 130, 199])
def test_generate_as_slime_asks_for_it(server, stored, start):
    sampling = {"temperature": 0.8, "max_new_tokens": 0, "skip_special_tokens": False}
    asked = ROWS[3] | {"sampling_params": sampling, "return_logprob": True}
    reply = server.json("/generate", asked | {"logprob_start_len": start})
    logprobs, ids, texts = zip(*reply["meta_info"]["input_token_logprobs"], strict=True)
    assert (list(ids), logprobs[0], set(texts)) == (ROWS[3]["input_ids"][start:], None, {None})
    np.testing.assert_array_equal(np.float32(logprobs[1:]), stored[3].targets["logprob"][start:])
    assert server.log().count("temperature 1 all the same") == 1


def test_the_routes_that_clients_poll(server):
    assert {server.ask(path)[0] for path in ("/health", "/health/", "/health_generate")} == {200}
    assert server.json("/v1/models")["data"][0]["max_model_len"] == 300
    assert server.json("/get_model_info")["model_path"] == "teacher"


def completion(**changes):
    return "/v1/completions", {"prompt": [5, 6], "prompt_logprobs": 1} | changes


def sglang(**changes):
    asked = {"input_ids": [5, 6], "return_logprob": True, "logprob_start_len": 0}
    return "/generate", asked | changes


def tensors(**changes):
    changed = tensors_of([{"input_ids": [5, 6, 7]}]) | changes
    return "/score", encode({k: np.array(v) for k, v in changed.items() if v is not None})


BAD_REQUESTS = [
    (("/v1/completions", b'{"prompt": [1,'), 400, "no JSON object"),
    (("/v1/completions", b""), 400, "no JSON object"),
    (("/v1/completions", b"[" * 100_000), 400, "depth"),
    (("/v1/completions", [1]), 400, "it is an array"),
    (completion(prompt="Hello"), 400, "no tokenizer"),
    (completion(prompt=["Hello"]), 400, "no tokenizer"),
    (completion(prompt=[[5], []]), 400, "row 1 has 0 tokens"),
    (completion(prompt=[5, 6.5]), 400, "token 1 of row 0 in prompt is no whole number"),
    (completion(prompt=[5, -1]), 400, "token 1 of row 0 is -1"),
    (completion(prompt=[5, 2**32 + 5]), 400, "the model's ids are 0 to"),
    (completion(prompt=[5] * 301), 400, "row 0 has 301 tokens, and the server takes 1 to 300"),
    (completion(prompt_logprobs=TOP + 1), 400, f"--logprobs {TOP}"),
    (completion(prompt_logprobs=None), 400, "prompt_logprobs must be given"),
    (completion(max_tokens=16), 400, "only scores"),
    (completion(stream=True), 400, "'stream' is not supported"),
    (completion(n=2), 400, "'n' is not supported"),
    (completion(model="student"), 404, "the model here is 'teacher', not 'student'"),
    (completion(prompt=[[5, 6], [5, POISON, 6]]), 422, "NaN or infinite logit in row 1"),
    (("/inference/v1/generate", {"token_ids": [5], "sampling_params": 1}), 400, "an object"),
    (sglang(image_data=["a"]), 400, "'image_data' is not supported"),
    (sglang(sampling_params={"max_new_tokens": 1}), 400, "must be 0"),
    (sglang(return_logprob=False), 400, "return_logprob"),
    (sglang(logprob_start_len=2), 400, "logprob_start_len"),
    (("/score", b"abc"), 400, "no safetensors file"),
    (("/score", b'{"input_ids": [5, 6]}'), 400, "no safetensors file"),
    (("/score", tensors()[1][:-1]), 400, "cut short"),
    (tensors(position=None), 400, "position must be given"),
    (tensors(input_ids=[[5, 6, 7]]), 400, "in one dimension"),
    (tensors(labels=[1]), 400, "'labels' is unknown"),
    (tensors(token_start=[0, 4]), 400, "token_start must rise"),
    (tensors(token_start=[0, 9, 3], target_start=[0, 2, 2]), 400, "token_start must rise"),
    (tensors(token_start=[]), 400, "token_start must rise"),
    (tensors(target_start=[0, 1, 2]), 400, "target_start must rise"),
    (tensors(position=[0, 1]), 400, "a target at 0"),
    (tensors(position=[2, 2]), 400, "a target at 2"),
    (tensors(position=[1, 3]), 400, "a target at 3"),
    (tensors(query_ids=[[1]]), 400, "a row for each target"),
    (tensors(query_ids=[[1] * 9] * 2), 400, "--query-ids 8"),
    (tensors(query_ids=[[1], [-2]]), 400, "query_ids has -2"),
    (("/v1/chat/completions", {}), 404, "only scores"),
    (("/score", None), 405, "POST"),
    (("/health", {}), 405, "GET"),
]


def test_a_bad_request_is_told_why_and_costs_only_itself(server, stored):
    for request, status, words in BAD_REQUESTS:
        assert words in server.refusal(*request, status), request
    assert server.ask(*completion(n=1, stream=False, echo=None, repetition_penalty=1.0))[0] == 200
    assert_same_bits(server.score(RECORDS), stored)
    server.wait_for("queued_tokens", lambda tokens: tokens == 0)


def test_it_never_forks(tmp_path, model):
    log = tmp_path / "trace"
    with serving("--model", model, *SETTINGS, wrapper=[*trace_processes(log), "-D"]) as served:
        served.score(ROWS)
    assert_no_fork(log, 1)
