"""The forms that belong to no one trainer."""

from pathlib import Path

import numpy as np

from .._best_entries import with_best_entries
from .._dataset import Dataset
from .._part import Row
from . import harmony
from .form import Form, Settings
from .json_files import json_text, write_json_lines
from .raw_text import RawTexts

# What a chat's template was given, in a row's details.
CHAT_KEYS = ("messages", "tools", "chat_template_kwargs")


class WithAnswers(Form):
    """A form that has the generated text."""

    def __init__(self, rows: Dataset, settings: Settings) -> None:
        super().__init__(rows, settings)
        self.raw_texts = RawTexts(rows, settings.model)


class Parquet(WithAnswers):
    """All that a row has, aligned as it is stored."""

    name = "parquet"
    is_parquet = True
    options = ("logprobs", "model")

    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        from .parquet_files import write_parquet

        about = {
            "kd_temperatures": rows.kd_temperatures,
            "vocab_size": {job["job_id"]: job["vocab_size"] for job in rows.manifests},
        }
        details = self.raw_texts.details(rows)
        records = (self._record(*both) for both in zip(rows, details, strict=True))
        write_parquet(records, folder, self.settings.file_rows, json_text(about))
        return self.raw_texts.notices

    def _record(self, row: Row, details: Row) -> Row:
        if self.settings.logprobs:
            row = with_best_entries(row, self.entries)
        # These have no one type across rows, so they are JSON in a string.
        identifier = details["id"]
        record = {
            **{name: details[name] for name in ("job_id", "record", "sample", "file", "line")},
            "id": identifier if isinstance(identifier, str | None) else json_text(identifier),
            "finish": details["finish"],
            "text": details.get("text"),
            "raw_text": details.get("raw_text"),
            **{key: json_text(details[key]) if key in details else None for key in CHAT_KEYS},
            "extra": json_text(details["extra"]),
            "prompt_length": details["prompt_length"],
            "vocab_size": int(row["vocab_size"]),
        }
        for name, values in row.items():
            if isinstance(values, np.ndarray):
                # Few readers of Parquet know float16.
                record[name] = values.astype(np.float32) if values.dtype == np.float16 else values
        labels = np.full_like(row["input_ids"], -100)
        labels[row["position"]] = row["input_ids"][row["position"]]
        return record | {"labels": labels}


class Chat(WithAnswers):
    """Each prompt's messages with the teacher's answer, for plain fine-tuning."""

    name = "chat"
    options = ("model",)

    def objection(self, details: Row) -> str | None:
        if details["finish"] == "scored":
            return "scored and not generated"
        if details["finish"] == "truncated":
            return "cut by --truncate"
        if details.get("text") is None:
            return "without text, for want of a tokenizer"
        if details.get("messages") is None:
            return "with a prompt that is not a chat"
        if details["finish"] == "length":  # a template would close it as if it were whole
            return "with an answer that was cut short"
        answer = details.get("raw_text", "")
        if harmony.has_channels(answer) and harmony.as_message(answer) is None:
            return "with channels that one message cannot hold"
        return super().objection(details)

    def write(self, rows: Dataset, longest: int, folder: Path) -> list[str]:
        chats = map(self._answered, self.raw_texts.details(rows))
        write_json_lines(chats, folder, "train-{:06}.jsonl", self.settings.file_rows)
        return self.raw_texts.notices

    @staticmethod
    def _answered(details: Row) -> Row:
        chat = {key: details[key] for key in CHAT_KEYS if key in details}
        messages, text = details["messages"], details["raw_text"]
        variables = dict(chat.pop("chat_template_kwargs", {}))
        is_continued = variables.pop("continue_final_message", False)
        if variables:
            chat["chat_template_kwargs"] = variables
        if harmony.has_channels(text) and not is_continued:
            return chat | {"messages": [*messages, harmony.as_message(text)]}
        if not is_continued:
            return chat | {"messages": [*messages, {"role": "assistant", "content": text}]}
        *earlier, last = messages
        content = last["content"]
        if isinstance(content, str):
            content += text
        else:
            content = [*content[:-1], content[-1] | {"text": content[-1]["text"] + text}]
        return chat | {"messages": [*earlier, last | {"content": content}]}
