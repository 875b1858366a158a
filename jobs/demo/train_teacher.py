"""Trains the bundled teacher, a Llama of 1.1 million weights, in about five minutes of one core.

usage: python jobs/demo/train_teacher.py [FOLDER]     (needs tests/requirements-reference.txt)
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from random import Random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from corpus import conversation

SEED = 0
STEPS, WARM_UP_STEPS, LEARNING_RATE = 1600, 60, 2e-3
BATCH_ROWS, ROW_TOKENS = 6, 192
TURN_START, TURN_END, PADDING = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
CHAT_TEMPLATE = """\
{% for turn in messages %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""


def train_tokenizer(random: Random) -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[PADDING, TURN_START, TURN_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    turns = (turn for _ in range(3000) for turn in conversation(random))
    tokenizer.train_from_iterator((f"{t['role']}\n{t['content']}" for t in turns), trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=TURN_END,
        pad_token=PADDING,
        chat_template=CHAT_TEMPLATE,
    )


def rows(tokenizer: PreTrainedTokenizerFast, random: Random) -> Iterator[list[int]]:
    """Conversations end to end, with each row starting where one does."""
    while True:
        row: list[int] = []
        while len(row) < ROW_TOKENS:
            text = tokenizer.apply_chat_template(conversation(random), tokenize=False)
            row += tokenizer.encode(str(text))
        yield row[:ROW_TOKENS]


def learning_rate_factor(step: int) -> float:
    return min((step + 1) / WARM_UP_STEPS, (1 + math.cos(math.pi * step / STEPS)) / 2)


def train(model: torch.nn.Module, source: Iterator[list[int]]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, (0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, learning_rate_factor)
    for step in range(1, STEPS + 1):
        batch = torch.tensor([next(source) for _ in range(BATCH_ROWS)])
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {STEPS}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).with_name("teacher")
    torch.manual_seed(SEED)
    torch.set_num_threads(1)
    random = Random(SEED)
    tokenizer = train_tokenizer(random)
    config = LlamaConfig.from_dict(
        {
            "vocab_size": len(tokenizer),
            "hidden_size": 128,
            "intermediate_size": 384,
            "num_hidden_layers": 4,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 64,
            "max_position_embeddings": 2048,
            "tie_word_embeddings": True,
            "bos_token_id": None,
            "eos_token_id": tokenizer.eos_token_id,
        }
    )
    model = AutoModelForCausalLM.from_config(config)
    train(model, rows(tokenizer, random))
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    main()
