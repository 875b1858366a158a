"""llmbatch.Teacher against `collate`, Transformers and the safetensors library."""

import os
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmbatch
from support import harness
from support.checkpoints import random_tokens, write_checkpoint
from support.servers import serving, tensors_of

SETTINGS = ["--device=cpu", "--logprobs=8", "--kd-temperatures=2"]
RECORDS = [
    {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}
    for ids, prompt in (
        (random_tokens(70, 1), 66),
        (random_tokens(9, 2), 1),
        (random_tokens(30), 12),
    )
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.fixture(scope="module")
def server(model):
    with serving("--model", model, *SETTINGS, "--query-ids=4") as served:
        yield served


@pytest.fixture(scope="module")
def stored(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("job")
    records = harness.write_jsonl(folder / "rows.jsonl", RECORDS)
    harness.llmbatch("--model", model, *SETTINGS, "-o", folder / "out", records)
    return llmbatch.collate(list(llmbatch.Dataset(folder / "out")))


def given(batch):
    return {name: batch[name].clone() for name in ("input_ids", "attention_mask", "labels")}


def assert_same_batch(batch, stored):
    assert batch.keys() == stored.keys()
    for name, values in batch.items():
        torch.testing.assert_close(values, stored[name], rtol=0, atol=0, msg=name)


def test_it_returns_what_collate_returns(server, stored):
    for address in (server.url, server.address_file):
        assert_same_batch(llmbatch.Teacher(address).score(**given(stored)), stored)


def test_a_submitted_batch_is_the_one_that_was_given(server, stored):
    arguments = given(stored)
    teacher = llmbatch.Teacher(server.url)
    pending = teacher.submit(**arguments)
    arguments["input_ids"].zero_()
    assert_same_batch(pending.result(), stored)
    with pytest.raises(ValueError, match="the model's ids are"):
        teacher.submit([[5, 1 << 20]]).result()


def test_left_padding_and_query_ids_line_up_with_a_students_logits(server, model, stored):
    batch = given(stored)
    for row, padding in enumerate((batch["attention_mask"] == 0).sum(1).tolist()):
        for values in batch.values():
            values[row] = values[row].roll(padding)
    mask = batch["attention_mask"]
    student = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        logits = student(batch["input_ids"], attention_mask=mask, position_ids=positions).logits
    asked = logits.topk(4, largest=False)
    teacher = llmbatch.Teacher(server.url)
    scored = teacher.score(**batch, query_ids=asked.indices)

    assert torch.equal(scored["top_logprobs"], stored["top_logprobs"])
    assert torch.equal(scored["labels"], batch["labels"])
    assert abs(llmbatch.kd_loss(logits, scored)) < 1e-3
    assert llmbatch.kd_loss(logits.roll(1, 1), scored) > 0.1
    row, target = (scored["position"] >= 0).nonzero(as_tuple=True)
    source = scored["position"][row, target] - 1
    expected = logits.log_softmax(-1).gather(2, asked.indices)[row, source]
    got = scored["query_logprobs"][row, target].float()
    torch.testing.assert_close(got, expected, rtol=2**-11, atol=1e-3)  # float16's rounding
    again = teacher.score(**batch, query_ids=scored["query_ids"])
    assert torch.equal(again["query_logprobs"], scored["query_logprobs"])


def test_without_labels_every_token_but_the_first_is_a_target(server):
    teacher = llmbatch.Teacher(server.url)
    assert teacher.score([[5, 6, 7]])["position"].tolist() == [[1, 2]]
    assert teacher.score([[5, 6]], labels=[[-100, -100]])["top_ids"].shape == (1, 0, 8)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input_ids": [5, 6]}, r"\[rows, tokens\]"),
        ({"input_ids": [[5, 2**32 + 6]]}, "fit in 32 bits"),
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "attention_mask is"),
        ({"input_ids": [[5, 0, 7]], "attention_mask": [[1, 0, 1]]}, "follows padding"),
        ({"input_ids": [[5, 6, 7]], "labels": [[6, 7, -100]]}, "its own index"),
        ({"input_ids": [[5, 6, 7]], "query_ids": [[[1]]]}, "by token or"),
        (
            {
                "input_ids": [[5, 6, 7], [0, 6, 7]],
                "attention_mask": [[1, 1, 1], [0, 1, 1]],
                "query_ids": [[[1], [2]], [[3], [4]]],
            },
            "without cutting off the last position",
        ),
        ({"input_ids": [[5, 6]], "query_ids": [[[1] * 5]]}, "--query-ids 4"),
    ],
)
def test_a_wrong_argument_is_named(server, arguments, words):
    with pytest.raises(ValueError, match=words):
        llmbatch.Teacher(server.url).score(**arguments)


def test_a_models_folder_is_no_address(model):
    with pytest.raises(ValueError, match="is a folder"):
        llmbatch.Teacher(model)


def test_it_may_wait_without_a_limit(server, stored):
    assert_same_batch(llmbatch.Teacher(server.url, timeout=None).score(**given(stored)), stored)


def test_a_students_tokenizer_is_checked(server, model):
    teacher = llmbatch.Teacher(server.url)
    tokenizer = AutoTokenizer.from_pretrained(model)
    teacher.check_tokenizer(tokenizer)
    swapped = {token: {5: 6, 6: 5}.get(n, n) for token, n in tokenizer.get_vocab().items()}
    with pytest.raises(llmbatch.DataError, match="stand for other tokens"):
        teacher.check_tokenizer(SimpleNamespace(get_vocab=lambda: swapped))


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_that_fork_from_a_busy_client_can_use_it(server, stored):
    teacher = pickle.loads(pickle.dumps(llmbatch.Teacher(server.url)))
    pending = [teacher.submit(**given(stored)) for _ in range(8)]

    def scored(batches):
        return os.getpid(), teacher.submit(**batches[0]).result()

    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
    results = list(DataLoader([given(stored)] * 4, collate_fn=scored, **options))
    assert len({pid for pid, _ in results} - {os.getpid()}) == 2
    for batch in [batch for _, batch in results] + [future.result() for future in pending]:
        assert_same_batch(batch, stored)


def test_the_safetensors_library_can_speak_the_binary_route(server, stored):
    request = {name: values.astype(np.int32) for name, values in tensors_of(RECORDS).items()}
    reply = safetensors.numpy.load(server.ask("/score", safetensors.numpy.save(request))[1])
    assert len(reply) == 6
    for name, values in reply.items():
        np.testing.assert_array_equal(values, stored[name][stored["position"] >= 0], strict=True)
