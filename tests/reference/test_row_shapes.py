"""Every row shape on a real tokenizer and chat template, live against Transformers."""

import json
import random
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from chat_models import TEMPLATES
from support.harness import write_jsonl
from support.row_oracle import expected_rows
from support.row_shapes import EXAMPLES, TRIALS, example_records, model_for, tokenize

REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
PIECES = ["the", " re", "ad", " ", "  ", "\n", "\n\n", "\t", "é", "e\u0301", "語", "🙂", "42", "'s"]
PIECES += ["{{ x }}", "assistant", "\r\n", '"', "\\", "\u00a0"]


@pytest.fixture(scope="module")
def smollm():
    return Path(snapshot_download(REPO, allow_patterns=["*.json", "*.jinja"]))


def awkward_records(count):
    """Each shape of text, with answers that start and end where tokens would like to merge."""
    rng = random.Random(0)

    def words():
        return "".join(rng.choices(PIECES, k=rng.randint(1, 8)))

    def chat(length):
        return [{"role": ("user", "assistant")[i % 2], "content": words()} for i in range(length)]

    for _ in range(count):
        yield {"text": f"1 {words()}"}
        yield {"prompt": words()}
        yield {"prompt": f"1 {words()}", "completion": words()}
        yield {"prompt": chat(3), "completion": chat(2)[1:]}
        yield {"messages": chat(rng.randint(1, 6))}
        yield {"conversations": [{"from": who, "value": words()} for who in ("human", "gpt")]}
        yield {"instruction": words(), "input": words(), "output": words()}
        yield {"body": {"messages": chat(1)}}


@pytest.mark.parametrize("name", TRIALS)
def test_ids_and_targets_equal_those_from_transformers(name, smollm, tmp_path):
    trial = TRIALS[name]
    model = model_for(trial, smollm, tmp_path)
    awkward = list(awkward_records(100))
    rows = tokenize(model, *trial.flags(), *EXAMPLES, write_jsonl("awkward.jsonl", awkward))
    records = example_records() + awkward
    for record, row, wanted in zip(
        records, rows, expected_rows(model, records, trial), strict=True
    ):
        assert row == wanted, record


ASKED = {"role": "user", "content": "Hi"}
ANSWERED = {"role": "assistant", "content": "Ho"}
CALLS = [{"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}]
CALLED = {"role": "assistant", "content": "", "tool_calls": CALLS}
RESULT = {"role": "tool", "content": "2"}

# A template, a chat as some tool saves it, and the same chat as Transformers wants it.
SPELLINGS = {
    "no-calls": ("llama3_1", [ASKED, ANSWERED | {"tool_calls": []}], [ASKED, ANSWERED]),
    "calls-in-a-string": (
        "qwen2_5",
        [ASKED, CALLED | {"tool_calls": json.dumps(CALLS)}],
        [ASKED, CALLED],
    ),
    "capital-role": (
        "llama3_1",
        [ASKED, CALLED, RESULT | {"role": "Tool"}, ANSWERED],
        [ASKED, CALLED, RESULT, ANSWERED],
    ),
    "types-of-parts": (
        "gemma3",
        [
            ASKED | {"content": [{"type": "input_text", "text": "H"}, {"text": "i"}]},
            ANSWERED | {"content": [{"type": "output_text", "text": "Ho"}]},
        ],
        [ASKED, ANSWERED],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_chat_in_another_spelling_has_the_same_ids(name, smollm):
    template, saved, clean = SPELLINGS[name]
    path = TEMPLATES[template]
    tokenizer = AutoTokenizer.from_pretrained(smollm)
    wanted = tokenizer.apply_chat_template(clean, chat_template=path.read_text(encoding="utf-8"))
    rows = write_jsonl("rows.jsonl", [{"messages": saved}])
    [row] = tokenize(smollm, "--chat-template", path, rows)
    assert row["input_ids"] == wanted["input_ids"]
