"""The job files in jobs/configs, each on the input that it is meant for."""

import json
import shutil
from pathlib import Path

from support.harness import ROOT, TEACHER, llmbatch, read_rows, write_jsonl

QUESTION = "What is the capital of France?"


def run_job(name, records, *options, model=TEACHER):
    config = ROOT / f"jobs/configs/{name}.json"
    source = write_jsonl("in.jsonl", records)
    llmbatch("--config", config, "--model", model, "--device=cpu", "-o", "out", source, *options)
    llmbatch("verify", "--config", config, "out")
    return read_rows("out")


def test_scoring_a_corpus():
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": "Paris."}]
    text, unfinished = run_job(
        "score-corpus", [{"text": "A cat says meow."}, {"messages": [*chat, chat[0]]}]
    )
    assert list(text.targets["position"]) == list(range(1, len(text.tokens)))
    assert (text.json["finish"], unfinished.json["finish"]) == ("scored", "scored")


def test_answering_prompts():
    [row] = run_job("answer-prompts", [{"prompt": QUESTION}])
    assert row.json["messages"] == [{"role": "user", "content": QUESTION}]
    assert "Paris" in row.json["text"]
    assert row.json["finish"] == "stop"


def test_long_reasoning_asks_the_template_for_thought_and_runs_to_the_models_length():
    model = Path(shutil.copytree(TEACHER, "model"))
    (model / "chat_template.jinja").write_text("{{ 'cat' * 9 if enable_thinking else 'cat' }}")
    # Past the default --max-tokens.
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 560}
    (model / "config.json").write_text(json.dumps(config))
    rows = run_job("long-reasoning", [{"prompt": QUESTION}], "--ignore-eos", model=model)
    assert [(row.sample, len(row.tokens)) for row in rows] == [(n, 560) for n in range(4)]
    assert len({row.tokens.tobytes() for row in rows}) == 4
    assert rows[0].prompt_length >= 9
