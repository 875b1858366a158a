"""The trials of row shapes that tests/e2e and tests/reference share: options over jobs/examples."""

import json
import shutil
from dataclasses import dataclass

from support.harness import ROOT, llmbatch

EXAMPLES = sorted((ROOT / "jobs/examples").glob("*.json*"))

# ChatML that shows tools, documents, calls, reasoning and variables, and starts with the BOS token.
RICH_TEMPLATE = """\
{{ bos_token }}{% if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}
{% for document in documents or [] %}{{ document | tojson }}{% endfor %}
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}
{{ turn.content }}{% for call in turn.tool_calls %}{{ call.function | tojson }}{% endfor %}
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}
{% endif %}
"""


@dataclass(frozen=True)
class Trial:
    rich: bool = False  # with the model as write_rich_model() changes it
    chat: bool = False
    regenerate: bool = False
    all_targets: bool = False
    cut_at: int | None = None

    def flags(self):
        return [
            *["--chat"] * self.chat,
            *["--regenerate"] * self.regenerate,
            *["--targets", "all"] * self.all_targets,
            *["--truncate", "--max-model-len", self.cut_at] * bool(self.cut_at),
        ]


TRIALS = {
    "plain": Trial(),
    "rich": Trial(rich=True),
    "chat": Trial(chat=True),
    "regenerate": Trial(regenerate=True),
    "all-cut": Trial(all_targets=True, cut_at=12),
}


def read_records(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text if path.suffix == ".json" else f"[{','.join(text.splitlines())}]")


def example_records():
    return [record for path in EXAMPLES for record in read_records(path)]


def write_rich_model(model, folder):
    """A ChatML model's tokenizer alone, with RICH_TEMPLATE and a BOS token before every text."""
    folder.mkdir()
    shutil.copy(model / "config.json", folder)
    tokenizer = json.loads((model / "tokenizer.json").read_bytes())
    bos = tokenizer["added_tokens"][0]
    name = bos["content"]
    single = [{"SpecialToken": {"id": name, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {name: {"id": name, "ids": [bos["id"]], "tokens": [name]}},
    }
    settings = {
        "tokenizer_class": "TokenizersBackend",
        "bos_token": name,
        "eos_token": "<|im_end|>",
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(RICH_TEMPLATE)
    return folder


def model_for(trial, model, scratch):
    return write_rich_model(model, scratch / "rich") if trial.rich else model


def tokenize(model, *arguments, **options):
    """The rows that `llmbatch tokenize` prints."""
    result = llmbatch("tokenize", "--model", model, *arguments, **options)
    return [json.loads(line) for line in result.stdout.splitlines()]
