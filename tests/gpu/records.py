"""The inputs that several files of GPU tests share."""

from gpu_jobs import DRY_RUN
from support.checkpoints import TOKEN_COUNT, random_tokens, rows_with_shared_prefixes

# On a GPU, more rows than the largest batch, and more tokens than the largest step.
MANY_RECORDS = rows_with_shared_prefixes() + [
    {"prompt_token_ids": random_tokens(1 + seed % 23, seed), "max_tokens": 2 + seed % 5}
    for seed in range(30 if DRY_RUN else 1100)
]
ANSWERS = {
    "Tell me a story.": "Far away, in a quiet harbour, lived Nia the sailor. The end.",
    "What is the capital of Peru?": "The capital of Peru is Lima.",
    "What is 6 plus 8?": "6 plus 8 is 14.",
    "Name three places.": "Here are three places: castle, garden and market.",
    "Write a little tale about a shy bear.": "Ivo was a shy bear from the old forest.",
}


def teacher_records(steps):
    exchange = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>\n"
    texts = [exchange.format(*pair) for pair in ANSWERS.items()]
    chats = [[{"role": "user", "content": question}] for question in ANSWERS]
    scored = [{"text": text} for text in [*texts, "".join(texts), "".join(reversed(texts))]]
    return scored + [{"messages": chat, "max_tokens": steps, "n": 8} for chat in chats]


def random_records(steps, vocab=TOKEN_COUNT):
    """The prompts end so that generating crosses the edge of a cache block."""
    scored = [{"input_ids": random_tokens(length, length, vocab)} for length in (230, 37)]
    prompts = [random_tokens(length, length, vocab) for length in (3, 62, 126, 190)]
    return scored + [{"prompt_token_ids": prompt, "max_tokens": steps} for prompt in prompts]
