"""Requests of many kinds on many subjects, for a real chat model to answer."""

import json
from itertools import product
from pathlib import Path
from random import Random

TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def choices(text: str) -> list[str]:
    return text.split("|")


SUBJECTS = choices(
    "volcanoes|the Moon|honey bees|vaccines|inflation|chess|jazz|the Roman Empire|electric cars|"
    "sourdough bread|black holes|recycling|sleep|democracy|the internet|coral reefs|football|"
    "photosynthesis|bridges|passwords|coffee|the Sahara|libraries|earthquakes|machine learning|"
    "gardening|taxes|penguins|the printing press|solar panels|friendship|databases|rivers|"
    "running|the French Revolution|antibiotics|photography|trains|prime numbers|the weather|"
    "moving house|job interviews|dinosaurs|the violin|saving money|Japan|compilers|tea|"
    "lighthouses|learning a language|DNA|board games|the Olympics|camping|magnets|theatre|"
    "old maps|wolves|airports|statistics"
)
REQUESTS = [
    "Explain {} to a child.",
    "List five facts about {}.",
    "Write a short poem about {}.",
    "Tell me a story that involves {}.",
    "What do people often get wrong about {}?",
    "Write an email that invites a colleague to a talk on {}.",
    "Give me three quiz questions on {}, with answers.",
    "Why should I care about {}?",
    "Write a dialogue in which two friends argue about {}.",
    "How do I start learning about {}? Give me steps.",
    "Describe {} in two sentences.",
    "Write a JSON object that describes a book on {}.",
    "What might change about {} in the next fifty years?",
    "Write the opening of a news report on {}.",
]
FUNCTIONS = choices(
    "reverses a string|merges two sorted lists|counts the words in a file|tests for a leap year|"
    "finds the median of a list|removes duplicates|does a binary search|parses a date|"
    "transposes a matrix|computes a factorial|checks that brackets match|retries a request"
)
LANGUAGES = ["Python", "C", "JavaScript", "Java", "Go", "Rust", "Ruby", "Bash"]
SUMS = [
    "A box holds {} pens. How many are in {} boxes? Show your steps.",
    "Solve x + {1} = {0}, and explain how.",
    "A train covers {} km in {} hours. What is its speed?",
    "What is {1} percent of {0}?",
]


def prompts() -> list[str]:
    """All of them, each once, in a fixed random order."""
    texts = [request.format(subject) for request, subject in product(REQUESTS, SUBJECTS)]
    texts += [f"Write a {a} function that {b}." for a, b in product(LANGUAGES, FUNCTIONS)]
    texts += [text.format(a, b) for text, a, b in product(SUMS, range(12, 99, 17), (2, 3, 5, 8))]
    Random(0).shuffle(texts)
    return texts


def write_prompts(path: Path, texts: list[str]) -> Path:
    chats = ({"messages": [{"role": "user", "content": text}]} for text in texts)
    path.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return path
