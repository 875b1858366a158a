"""Dataset.check_tokenizer: what the job records of a vocabulary, against AutoTokenizer's."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import real_tokenizers
from llmbatch import DataError, Dataset
from support import harness
from support import tokenizer_cases as cases
from support.variants import ARCHITECTURES

# Added tokens that are normalised, that the model has too, and that only a config file names.
SMALL = ["added-pieces", "qwen2-overrules", "config-adds-tokens", "old-token-files"]


def job_with(tokenizer_folder, output="out"):
    """The output of a dummy teacher with that tokenizer."""
    model = Path(f"{output}.model")
    shutil.copytree(tokenizer_folder, model, ignore=shutil.ignore_patterns("*.safetensors"))
    own = (
        json.loads((model / "config.json").read_text()) if (model / "config.json").exists() else {}
    )
    config = json.loads((harness.TEACHER / "config.json").read_text())
    config |= {"vocab_size": 152_064, "hidden_size": 16, "num_hidden_layers": 1}
    config["model_type"] = own.get("model_type", "llama")  # it chooses the tokenizer's class
    config["architectures"] = [ARCHITECTURES[config["model_type"]]]
    (model / "config.json").write_text(json.dumps(config))
    records = harness.write_jsonl("records.jsonl", [{"input_ids": [3, 4]}])
    options = ["--load-format", "dummy", "--device", "cpu", "--threads", 1, "--max-model-len", 8]
    harness.llmbatch("--model", model, *options, "-o", output, records)
    return Dataset(output), model


@pytest.mark.parametrize("name", ["smollm2", "llama3", "mistral", "qwen3"])
def test_real_tokenizer(name):
    try:
        rows, model = job_with(real_tokenizers.folder(name))
    except real_tokenizers.UnavailableError as error:
        pytest.skip(str(error))
    rows.check_tokenizer(AutoTokenizer.from_pretrained(model))


@pytest.mark.parametrize("name", SMALL)
def test_small_tokenizer(name):
    rows, model = job_with(
        cases.write_folder("small", cases.CASES[name], cases.read_expected()["models"])
    )
    rows.check_tokenizer(AutoTokenizer.from_pretrained(model))


def test_a_student_may_have_more_tokens_but_no_others():
    rows, _ = job_with(harness.TEACHER)
    student = AutoTokenizer.from_pretrained(harness.TEACHER)
    student.add_special_tokens({"pad_token": "<pad>"})
    rows.check_tokenizer(student)
    rows.check_tokenizer(Tokenizer.from_file(str(harness.TEACHER / "tokenizer.json")))

    content = json.loads((harness.TEACHER / "tokenizer.json").read_text())
    vocabulary = content["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    with pytest.raises(DataError, match="958 ids stand for other tokens"):
        rows.check_tokenizer(Tokenizer.from_str(json.dumps(content)))

    student.save_pretrained("larger")
    with pytest.raises(DataError, match="it has 958 tokens and the teacher's 959"):
        job_with("larger", "other")[0].check_tokenizer(
            AutoTokenizer.from_pretrained(harness.TEACHER)
        )
