"""Trains a student on its own answers, which a running `llmbatch serve` scores.

    python jobs/train_on_policy.py --student DIR --teacher URL --prompts FILE --output_dir D

The teacher scores each round's answers while the student trains on those of the round before.
"""

import argparse
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    get_linear_schedule_with_warmup,
    set_seed,
)

import llmbatch

Batch = dict[str, torch.Tensor]


def logits_of(student: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    ids, mask = ids.to(student.device), mask.to(student.device)
    positions = (mask.cumsum(1) - 1).clamp(min=0)  # the prompts are padded on the left
    output = student(ids, attention_mask=mask, position_ids=positions, use_cache=False)
    return torch.as_tensor(output.logits)


@torch.no_grad()
def write_answers(student: Any, tokenizer: Any, chats: Any, options: argparse.Namespace) -> Batch:
    """Teacher's arguments. An answer's tokens are the targets, up to and with its end token."""
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(student.device)
    # Some models end a turn with another token than their tokenizer's end of text.
    ends = torch.tensor(student.generation_config.eos_token_id or []).long().flatten().tolist()
    ends.append(tokenizer.eos_token_id)
    ids = student.eval().generate(
        **prompts,
        do_sample=True,
        temperature=1.0,
        top_p=1.0,
        repetition_penalty=1.0,
        top_k=options.top_k,
        max_new_tokens=options.max_new_tokens,
        eos_token_id=ends,
        pad_token_id=tokenizer.pad_token_id,
    )
    start = prompts["input_ids"].shape[1]
    is_end = torch.isin(ids[:, start:], ids.new_tensor(ends)).long()
    mask = torch.cat([prompts["attention_mask"], is_end.cumsum(1) == is_end], 1)
    labels = ids.masked_fill(mask == 0, -100)
    labels[:, :start] = -100
    answers = {"input_ids": ids, "attention_mask": mask, "labels": labels}
    if options.query_ids > 0:
        pieces = zip(ids.split(options.batch_size), mask.split(options.batch_size), strict=True)
        best = [logits_of(student, *piece).topk(options.query_ids).indices for piece in pieces]
        answers["query_ids"] = torch.cat(best)
    return answers


def scored_rounds(teacher: llmbatch.Teacher, rounds: Iterator[Batch]) -> Iterator[Batch]:
    pending = teacher.submit(**next(rounds))
    for answers in rounds:
        earlier, pending = pending, teacher.submit(**answers)
        yield earlier.result()
    yield pending.result()


def batches(rounds: Iterator[Batch], options: argparse.Namespace) -> Iterator[Batch]:
    for scored in rounds:
        for _ in range(options.passes):
            for rows in torch.randperm(len(scored["input_ids"])).split(options.batch_size):
                yield {name: values[rows] for name, values in scored.items()}


def read_chats(path: Path) -> list[Any]:
    chats = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            record = json.loads(line)
            match chat := record.get("messages") or record.get("prompt"):
                case [*_, {"role": "assistant"}]:
                    raise SystemExit(f"{path}:{number} is answered already; remove its last turn")
                case list():
                    chats.append(chat)
                case _:
                    raise SystemExit(
                        f"{path}:{number} has no list of turns in `messages` or `prompt`"
                    )
    if not chats:
        raise SystemExit(f"{path} has no prompt")
    return chats


def parse_options(words: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add, url, usual = parser.add_argument, os.environ.get("TEACHER_URL"), "; default: %(default)s"
    add("--student", required=True, help="the model to start from, with the teacher's tokenizer")
    add("--teacher", default=url, required=not url, help="a URL or address file; else TEACHER_URL")
    add("--prompts", type=Path, required=True, help="JSON Lines of chats to answer")
    add("--output_dir", type=Path, required=True)
    add("--round_size", type=int, default=64, help=f"answers written at once{usual}")
    add("--passes", type=int, default=1, help=f"over each round's answers{usual}")
    add("--batch_size", type=int, default=8, help=f"answers in a step{usual}")
    add("--max_new_tokens", type=int, default=512, help=f"of an answer{usual}")
    add("--top_k", type=int, default=0, help="the student draws from its best K; default: all")
    add("--divergence", choices=["forward", "reverse", "jsd"], default="forward")
    add("--query_ids", type=int, default=0, help="asks the teacher at the student's best N too")
    add("--learning_rate", type=float, default=5e-5, help=f"of AdamW, falling to 0{usual}")
    add("--warmup_steps", type=int, default=0)
    add("--save_steps", type=int, default=500, help=f"between checkpoints of the model{usual}")
    add("--seed", type=int, default=0)
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(words)
    for name in ("round_size", "passes", "batch_size", "max_new_tokens", "save_steps"):
        if getattr(options, name) < 1:
            parser.error(f"--{name} must be at least 1")
    return options


def main(words: list[str] | None = None) -> None:
    options = parse_options(words)
    set_seed(options.seed)
    chats = read_chats(options.prompts)
    rounds = [chats[n : n + options.round_size] for n in range(0, len(chats), options.round_size)]
    steps = options.passes * sum(math.ceil(len(own) / options.batch_size) for own in rounds)

    tokenizer = AutoTokenizer.from_pretrained(options.student, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    teacher = llmbatch.Teacher(options.teacher)
    teacher.check_tokenizer(tokenizer)
    student: Any = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32)
    student.to(options.device)
    optimizer = torch.optim.AdamW(student.parameters(), options.learning_rate, weight_decay=0)
    schedule = get_linear_schedule_with_warmup(optimizer, options.warmup_steps, steps)

    answers = (write_answers(student, tokenizer, own, options) for own in rounds)
    scored = scored_rounds(teacher, answers)
    for step, batch in enumerate(batches(scored, options), 1):
        logits = logits_of(student.train(), batch["input_ids"], batch["attention_mask"])
        loss = llmbatch.kd_loss(logits, batch, divergence=options.divergence)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step} of {steps}: loss {loss.item():.6f}", flush=True)
        if step % options.save_steps == 0:
            student.save_pretrained(options.output_dir / f"checkpoint-{step}")
    student.save_pretrained(options.output_dir)
    tokenizer.save_pretrained(options.output_dir)


if __name__ == "__main__":
    main()
