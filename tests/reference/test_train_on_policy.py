"""jobs/train_on_policy.py, against Transformers as the teacher."""

import re
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.harness import ROOT, TEACHER, write_jsonl
from support.servers import serving

sys.path.insert(0, str(ROOT / "jobs"))
import train_on_policy

PROMPTS = ["Hi.", "Tell me a long story about a fox.", "Why?", "Count to three.", "And then?"]


@torch.no_grad()
def dense_loss(teacher, student, rows):
    """Each row alone and without padding."""
    losses = []
    for ids, start in rows:
        wanted, got = (
            m(ids[None]).logits[0, start - 1 : -1].log_softmax(1) for m in (teacher, student)
        )
        losses.append((wanted.exp() * (wanted - got)).sum(1))
    return torch.cat(losses).mean().item()


def test_a_student_learns_from_its_own_answers(monkeypatch, capsys):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    config = AutoConfig.from_pretrained(TEACHER, num_hidden_layers=1)
    student = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    ends = student.generation_config.eos_token_id = list(range(500, 700))  # so lengths differ
    student.save_pretrained("student")
    tokenizer.save_pretrained("student")
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    prompts = write_jsonl(
        "prompts.jsonl", [{"messages": chat} for chat in chats[:-1]] + [{"prompt": chats[-1]}]
    )
    written, write_answers = [], train_on_policy.write_answers

    def noted(*arguments):
        written.append(write_answers(*arguments))
        return written[-1]

    monkeypatch.setattr(train_on_policy, "write_answers", noted)
    words = ["--student=student", f"--prompts={prompts}", "--output_dir=trained", "--device=cpu"]
    words += ["--round_size=3", "--passes=2", "--max_new_tokens=12", "--learning_rate=3e-3"]
    words.append("--query_ids=4")
    # As many entries as the vocabulary has, so that the tail is empty.
    options = ["--device=cpu", "--logprobs=958", "--query-ids=4", "--store=float32"]
    with serving("--model", TEACHER, *options) as server:
        monkeypatch.setenv("TEACHER_URL", server.url)
        train_on_policy.main(words)
        assert server.json("/stats")["rows"] == len(PROMPTS)

    rows = []
    first = (written[0][name] for name in ("input_ids", "attention_mask", "query_ids"))
    for chat, ids, mask, asked in zip(chats[:3], *first, strict=True):
        best = student(ids[mask == 1][None]).logits[0].topk(4).indices
        assert torch.equal(asked[mask == 1], best)
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        *before, last = ids[mask == 1][len(prompt) :].tolist()
        assert not set(before) & set(ends)
        assert last in [*ends, tokenizer.eos_token_id] or len(before) == 11
        rows.append((ids[mask == 1], len(prompt)))
    assert len({len(ids) - start for ids, start in rows}) > 1
    losses = re.findall(r"of 4: loss (\S+)", capsys.readouterr().out)
    teacher = AutoModelForCausalLM.from_pretrained(TEACHER, dtype=torch.float32)
    assert len(losses) == 4
    assert float(losses[0]) == pytest.approx(dense_loss(teacher, student, rows), rel=1e-4)
    trained = AutoModelForCausalLM.from_pretrained("trained")
    assert dense_loss(teacher, trained, rows) < 0.9 * float(losses[0])


def test_a_chat_that_is_answered_already_is_refused(tmp_path):
    asked = [{"role": "user", "content": "Hi."}]
    answered = [*asked, {"role": "assistant", "content": "Hello."}]
    chats = tmp_path / "chats.jsonl"
    write_jsonl(chats, [{"messages": answered + asked}, {"messages": answered}])
    with pytest.raises(SystemExit, match=r"chats\.jsonl:2 is answered already"):
        train_on_policy.read_chats(chats)
