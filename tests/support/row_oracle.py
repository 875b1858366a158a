"""What `llmbatch tokenize` must print for a ChatML model, worked out with Transformers."""

from transformers import AutoTokenizer

ROLES = {"human": "user", "gpt": "assistant"}
END_OF_TURN = "<|im_end|>"


def turns(value, role):
    return value if isinstance(value, list) else [{"role": role, "content": value}]


def as_chat(record):
    """The messages, and the first of them that may be scored."""
    if "messages" in record:
        return record["messages"], 0
    if "conversations" in record:
        system = turns(record["system"], "system") if "system" in record else []
        said = [{"role": ROLES[t["from"]], "content": t["value"]} for t in record["conversations"]]
        return system + said, 0
    if "instruction" in record:
        question = "\n\n".join(filter(None, [record["instruction"], record.get("input")]))
        return turns(question, "user") + turns(record.get("output", []), "assistant"), 0
    prompt = turns(record["prompt"], "user")
    answer = record.get("completion", record.get("response", []))
    return prompt + turns(answer, "assistant"), len(prompt)


def reaching_into(spans, offsets):
    return [i for i, (a, b) in enumerate(offsets) if any(a < end and b > at for at, end in spans)]


def chat_row(tokenizer, record, trial):
    messages, first = as_chat(record)
    if trial.regenerate and messages[-1]["role"] == "assistant":
        messages = messages[:-1]
    settings = {name: record.get(name) for name in ("tools", "documents")}
    settings |= record.get("chat_template_kwargs", {})

    def render(messages, **more):
        return tokenizer.apply_chat_template(messages, **settings, **more)

    if record.get("continue_final_message"):
        return render(messages, continue_final_message=True)["input_ids"], None
    if messages[-1]["role"] != "assistant":
        return render(messages, add_generation_prompt=True)["input_ids"], None
    text = render(messages, tokenize=False)
    spans = []
    for index in range(first, len(messages)):
        if messages[index]["role"] == "assistant" and not messages[index].get("is_context"):
            before = render(messages[:index], add_generation_prompt=True, tokenize=False)
            assert text.startswith(before)
            spans.append((len(before), text.index(END_OF_TURN, len(before)) + len(END_OF_TURN)))
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    return render(messages)["input_ids"], reaching_into(spans, encoded["offset_mapping"])


def whole_row(tokenizer, record, trial):
    """The ids, and the positions of the answer; None for a prompt."""
    record = record.get("body", record)
    if "prompt_token_ids" in record:
        return record["prompt_token_ids"], None
    if "input_ids" in record:
        labels = record.get("labels", record["input_ids"])
        return record["input_ids"], [i for i, label in enumerate(labels) if label != -100]
    if "text" in record:
        ids = tokenizer(record["text"])["input_ids"]
        return ids, range(len(ids))
    if trial.chat or not isinstance(record.get("prompt"), str):
        return chat_row(tokenizer, record, trial)
    prompt, answer = record["prompt"], record.get("completion", record.get("response"))
    if answer is None or trial.regenerate:
        return tokenizer(prompt)["input_ids"], None
    encoded = tokenizer(prompt + answer, return_offsets_mapping=True)
    span = (len(prompt), len(prompt + answer))
    return encoded["input_ids"], reaching_into([span], encoded["offset_mapping"])


def expected_rows(model, records, trial):
    tokenizer = AutoTokenizer.from_pretrained(model)
    rows = []
    for number, record in enumerate(records):
        ids, answer = whole_row(tokenizer, record, trial)
        if trial.cut_at:
            ids = ids[: trial.cut_at - (answer is None)]
        targets = [i for i in range(1, len(ids)) if trial.all_targets or i in (answer or ())]
        rows.append({"record": number, "input_ids": ids, "targets": targets})
    return rows
