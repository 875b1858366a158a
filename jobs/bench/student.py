"""Trains one small student three ways on SmolLM2's answers and once on its own, and draws how close
each gets.

Closeness is the KL divergence from the teacher's whole distribution, on answers to other prompts.
It needs the Python package, and writes FOLDER/curves.svg. Stages that are finished are not redone.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import llmbatch
from chart import box, text
from common.chat_prompts import TEACHER, prompts, write_prompts
from common.job_files import ROOT
from common.server import HOST, serving
from common.whole_job import run

TRAINING_ANSWERS, HELD_OUT_ANSWERS, STEPS = 512, 32, 768
CHECKED = range(STEPS // 12, STEPS + 1, STEPS // 12)
SCHEDULE = f"--learning_rate 5e-3 --warmup_steps 30 --save_steps {CHECKED.step} --seed 0"
OFFLINE = (
    f"--max_steps {STEPS} --per_device_train_batch_size 2 --save_only_model --use_cpu --bf16 "
    "--disable_tqdm true"
)
# As many answers and steps as offline, and so about as much work for the teacher.
ON_POLICY = "--round_size 8 --passes 3 --batch_size 2 --max_new_tokens 160 --device cpu"
# The teacher's jobs. The two for training give the same tokens, as they have the same seed.
JOBS = {
    "train": (prompts()[:TRAINING_ANSWERS], "--logprobs=64"),
    "train-draws": (prompts()[:TRAINING_ANSWERS], "--logprobs=1 --draws=50"),
    "held-out": (prompts()[-HELD_OUT_ANSWERS:], "--logprobs=all"),
}
# A run's label, colour, job and options. The one without a job has a server.
RUNS = {
    "tokens": ("Tokens alone", "#8a8a8a", "train", "--token_weight 1"),
    "draws": ("50 draws", "#2e9e6b", "train-draws", "--tail draws"),
    "top": ("Top 64", "#e08a1e", "train", "--tail bucket"),
    "on-policy": ("On-policy, top 64", "#3b6fd4", None, "--top_k 64"),
}
LEFT, SPAN, RIGHT, TOP, RISE, BOTTOM = 50, 560, 60, 64, 280, 46
Curves = dict[str, dict[int, float]]


def write_student(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    config = sizes | {"num_attention_heads": 2, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        LlamaConfig.from_dict(config | {"tie_word_embeddings": True})
    )
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def divergence(checkpoint: Path, held_out: list[dict[str, torch.Tensor]]) -> float:
    """Written out, so that the measure does not rest on the loss that it judges."""
    student, total = AutoModelForCausalLM.from_pretrained(checkpoint), 0.0
    for row in held_out:
        logits = student(row["input_ids"][None].long(), logits_to_keep=row["position"] - 1).logits
        teacher = row["logprobs"].float().log_softmax(1)
        total += float((teacher.exp() * (teacher - logits[0].log_softmax(1))).sum())
    return total / sum(len(row["position"]) for row in held_out)


def draw(curves: Curves) -> Iterator[str]:
    values = [value for curve in curves.values() for value in curve.values()]
    low, high = int(2 * min(values)), int(2 * max(values)) + 1  # in half nats

    def place(step: float, value: float) -> tuple[float, float]:
        return LEFT + SPAN * step / STEPS, TOP + RISE * (high - 2 * value) / (high - low)

    width, height = LEFT + SPAN + RIGHT, TOP + RISE + BOTTOM
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">'
    )
    yield box(0, 0, width, height, "white")
    yield text(LEFT, 18, "KL divergence from the teacher on held-out answers, in nats a token")
    for half in range(low, high + 1):
        y = place(0, half / 2)[1]
        yield box(LEFT, y, SPAN, 1, "#d0d0d0") + text(LEFT - 8, y + 4, f"{half / 2:.1f}", "end")
    for step in range(0, STEPS + 1, STEPS // 6):
        yield text(place(step, 0)[0], TOP + RISE + 18, str(step), "middle")
    yield text(LEFT + SPAN / 2, height - 10, "Training steps", "middle")
    label_y = 0.0
    for index, (name, (label, colour, *_)) in enumerate(RUNS.items()):
        yield box(LEFT + 130 * index, 30, 12, 12, colour) + text(LEFT + 130 * index + 18, 40, label)
        points = " ".join("{:.1f},{:.1f}".format(*place(*point)) for point in curves[name].items())
        yield f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
    for last in sorted((curve[STEPS] for curve in curves.values()), reverse=True):
        label_y = max(place(0, last)[1] + 4, label_y + 13)
        yield text(LEFT + SPAN + 8, label_y, f"{last:.2f}")
    yield "</svg>"


def ask_teacher(program: str, folder: Path, name: str) -> Path:
    texts, stored = JOBS[name]
    if not (folder / name / "_SUCCESS").exists():
        # At temperature 1, where the tokens alone are unbiased samples of the teacher too.
        job = [f"--model={TEACHER}", "--max-tokens=160", "--refill", f"--output={folder / name}"]
        run(program, *job, *stored.split(), str(write_prompts(folder / f"{name}.jsonl", texts)))
    return folder / name


def train(program: str, folder: Path, name: str) -> None:
    _, _, job, own = RUNS[name]
    write_student(folder / name / "checkpoint-0")
    words = [f"--student={folder / name}/checkpoint-0", f"--output_dir={folder / name}"]
    words += f"{SCHEDULE} {OFFLINE if job else ON_POLICY} {own}".split()
    if job:
        data = ask_teacher(program, folder, job)
        run(sys.executable, f"{ROOT}/jobs/train_student.py", f"--data={data}", *words)
        return
    words.append(f"--prompts={write_prompts(folder / f'{name}.jsonl', JOBS['train'][0])}")
    with serving([program, "serve", f"--model={TEACHER}", "--max-model-len=512"]) as server:
        url = f"http://{HOST}:{server.port}"
        run(sys.executable, f"{ROOT}/jobs/train_on_policy.py", f"--teacher={url}", *words)


def learn(program: str, folder: Path, name: str) -> dict[int, float]:
    """The run's divergence by step."""
    student, curve = folder / name, folder / f"{name}.json"
    if not curve.exists():
        if not (student / "model.safetensors").exists():
            train(program, folder, name)
        held_out = [
            {key: torch.tensor(row[key]) for key in ("input_ids", "position", "logprobs")}
            for row in llmbatch.Dataset(ask_teacher(program, folder, "held-out"))
        ]
        values = [divergence(student / f"checkpoint-{step}", held_out) for step in CHECKED]
        curve.write_text(json.dumps(values))
    return dict(zip(CHECKED, json.loads(curve.read_text()), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the jobs and the students; about 1 GB")
    parser.add_argument("--program", default="build/llmbatch")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    curves: Curves = {}
    for name, (label, *_) in RUNS.items():
        curves[name] = learn(options.program, options.folder, name)
        print(f"{label}:", *(f"{value:.3f}" for value in curves[name].values()), flush=True)
    (options.folder / "curves.svg").write_text("\n".join(draw(curves)) + "\n")


if __name__ == "__main__":
    main()
