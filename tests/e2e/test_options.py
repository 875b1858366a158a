"""Flags, the environment and --config; finding the model and the inputs."""

import json
import shutil
from pathlib import Path

import pytest

from support.harness import llmbatch, read_rows, write_jsonl
from support.small_jobs import only_error


@pytest.fixture(autouse=True)
def _prompt():
    write_jsonl("in.jsonl", [{"prompt_token_ids": [5, 6, 7], "question": None}])


def settings(*arguments, **options):
    llmbatch("in.jsonl", "--device=cpu", "--overwrite", *arguments, **options)
    return json.loads(Path("in.logprobs/manifest.json").read_text())["settings"]


def test_a_flag_beats_the_environment_which_beats_the_file(small_job):
    job = {
        "model": str(small_job.model),
        "max_tokens": 2.0,
        "top-p": 0.9,
        "seed": 1,
        "n": 1,
        "stop": ["a", "b\0"],
        "stop_token_ids": [9, 4],
        "ignore_eos": True,
        "chat": True,
        "field": {"prompt": "question"},
        "chat_template_kwargs": {"thinking": False},
        "logprobs": "all",
        "min_p": None,
    }
    Path("job.json").write_text("\ufeff" + json.dumps(job, indent=1).replace("\n", "\r\n"))
    env = {"LLMBATCH_SEED": 2, "LLMBATCH_N": 2, "LLMBATCH_CHAT": "0", "LLMBATCH_TOP_P": ""}
    got = settings("--config", "job.json", "-n", 3, "--top-k=-1", env=env)
    assert (
        got.items()
        >= {
            "max-tokens": 2,
            "top-p": 0.9,
            "top-k": 0,
            "seed": 2,
            "n": 3,
            "chat": False,
            "stop": ["a", "b\0"],
            "stop-token-ids": [4, 9],
            "field": {"prompt": "question"},
            "chat-template-kwargs": {"thinking": False},
            "logprobs": "all",
        }.items()
    )
    got = settings("--stop", "c", "--stop", "d", env={"LLMBATCH_CONFIG": "job.json"})
    assert got["stop"] == ["c", "d"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--logprobs", "0"],
            "--logprobs must be a whole number from 1 to 1024, or 'all', not '0'",
        ),
        (["--logprobs", "1025"], "not '1025'"),
        (["--max-tokens", "1.5"], "whole number"),
        (["--seed", "9" * 20], "whole number"),
        (["--top-p", "0"], "above 0"),
        (["--temperature", "nan"], "from 0"),
        (["--temperature", "0,7"], "not '0,7'"),
        (["--store", "int8"], "one of float16|float32"),
        (["--shard", "2/2"], "I/N"),
        (["--stop", ""], "not empty"),
        (["--stop-token-ids", "1,x"], "token ids"),
        (["--stop-token-ids", "261"], "vocabulary"),
        (["--field", "prompt"], "KEY=NAME"),
        (["--chat-template-kwargs", "[]"], "JSON object"),
        (["--max-model-len", "9999"], "more than the model's 1024"),
        (["--max_tokens", "5"], "it is spelt --max-tokens"),
        (["--temp", "1"], "unknown option --temp"),
        (["--json"], "not an option of `llmbatch`"),
        (["--limit"], "needs a value"),
        (["--\x1b[2J"], "--\\x1b[2J"),
        (["--model", "no/such-model"], "hf download no/such-model"),
        (["absent.jsonl"], "absent.jsonl"),
        (["@absent"], "absent"),
    ],
)
def test_a_wrong_option_is_refused_by_name(small_job, arguments, message):
    result = llmbatch("tokenize", "--model", small_job.model, "in.jsonl", *arguments, status=2)
    assert message in only_error(result.stderr).replace("llmbatch tokenize", "llmbatch")
    assert not result.stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"max_token": 1}', "job.json: 'max_token' is not an option"),
        ('{"max_tokens": "many"}', "job.json: max_tokens must be"),
        ('{"stop": [1]}', "must be a string"),
        ('{"seed": 1,\n"seed": 2}', "job.json, line 2"),
    ],
)
def test_a_wrong_config_file_is_refused_by_name(content, message):
    Path("job.json").write_text(content)
    assert message in llmbatch("--config", "job.json", "in.jsonl", status=2).stderr


def test_variables_are_named_when_wrong_or_unknown():
    stderr = llmbatch(
        "in.jsonl", env={"LLMBATCH_MODLE": "x", "LLMBATCH_SEED": "x"}, status=2
    ).stderr
    assert "LLMBATCH_MODLE is not an option" in stderr
    assert "LLMBATCH_SEED must be" in stderr


def test_a_usage_error_is_printed_once_by_many_ranks():
    assert "--model" in only_error(llmbatch("in.jsonl", ranks=3, status=2).stderr)


def test_help_and_version_go_to_standard_output():
    assert "--tp, --tensor-parallel-size N" in llmbatch("--help").stdout
    assert "--max-tokens N" not in llmbatch("status", "-h").stdout
    assert llmbatch("--version").stdout.startswith("llmbatch 0.")


def test_a_repo_id_is_found_in_the_hub_cache(small_job, tmp_path):
    repository = tmp_path / "home/hub/models--some-lab--tiny"
    shutil.copytree(small_job.model, repository / "snapshots/c0ffee")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("c0ffee")
    env = {"HF_HUB_CACHE": "", "HF_HOME": tmp_path / "home", "LLMBATCH_MODEL": "some-lab/tiny"}
    assert settings("--max-tokens", 1, env=env)["max-tokens"] == 1


def test_a_list_of_inputs_numbers_records_across_them(small_job):
    write_jsonl("two words.jsonl", [{"input_ids": [8, 9]}, {"input_ids": [10, 11]}])
    Path("list.txt").write_bytes(b"\xef\xbb\xbftwo words.jsonl\r\n\r\nin.jsonl")
    llmbatch(*small_job.settings, "--device=cpu", "--max-tokens", 1, "@list.txt")
    places = [(r.record, r.json["file"], r.json["line"]) for r in read_rows("two words.logprobs")]
    assert places == [(0, "two words.jsonl", 1), (1, "two words.jsonl", 2), (2, "in.jsonl", 1)]
