"""jobs/train_student.py and the stock trainers, against plain PyTorch on whole distributions."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from llmbatch import Dataset, trainer_collate, trainer_loss
from support.harness import ROOT, TEACHER, llmbatch, read_rows, run, write_jsonl
from support.rejection_sampling import recipe, run_step

sys.path.insert(0, str(ROOT / "jobs"))
import train_student

# With plain descent at this rate, a step is the gradient itself.
ONE_STEP = ["--max_steps=1", "--optim=sgd", "--learning_rate=1", "--max_grad_norm=0", "--use_cpu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A student, and four answers whose lengths differ widely."""
    folder = tmp_path_factory.mktemp("student")
    records = [{"prompt": "Tell me a story.", "max_tokens": n} for n in (1, 3, 17, 40)]
    source = write_jsonl(folder / "prompts.jsonl", records)
    # As many entries as the vocabulary has, so that the tail is empty.
    options = ["--chat", "--device=cpu", "--logprobs=958", "--store=float32", "--kd-temperatures=2"]
    llmbatch("--model", TEACHER, *options, "-o", folder / "data", source)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(TEACHER, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "student")
    AutoTokenizer.from_pretrained(TEACHER).save_pretrained(folder / "student")
    return folder


def load(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def arguments(folder, *more):
    paths = [f"--student={folder}/student", f"--data={folder}/data", "--output_dir=trained"]
    return [*paths, *ONE_STEP, *more]


def assert_one_exact_step(folder, token_weight=0, temperature=1, rows=None):
    teacher, student, losses = load(TEACHER), load(folder / "student"), []
    for row in rows or read_rows(folder / "data"):
        tokens, own = torch.tensor(row.tokens).long(), slice(row.prompt_length - 1, -1)
        logits, wanted = (model(tokens[None]).logits[0, own] for model in (student, teacher))
        soft = (wanted.detach() / temperature).softmax(1)
        distilled = -(soft * (logits / temperature).log_softmax(1)).sum(1) * temperature**2
        plain = -logits.log_softmax(1).gather(1, tokens[row.prompt_length :, None])[:, 0]
        losses.append(token_weight * plain + (1 - token_weight) * distilled)
    torch.cat(losses).mean().backward()
    for before, after in zip(student.parameters(), load("trained").parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("micro_batches", "token_weight", "temperature"), [(1, 0, 1), (4, 0, 1), (2, 1, 1), (2, 0.3, 2)]
)
def test_a_step_is_the_same_however_it_is_split(folder, micro_batches, token_weight, temperature):
    split = [f"--per_device_train_batch_size={4 // micro_batches}"]
    split += [f"--gradient_accumulation_steps={micro_batches}"]
    loss = [f"--token_weight={token_weight}", f"--temperature={temperature}"]
    train_student.main(arguments(folder, *split, *loss))
    assert_one_exact_step(folder, token_weight, temperature)


def test_and_where_one_process_sees_two_gpus(folder, monkeypatch):
    """Trainer then takes its path for DataParallel, which on a CPU just calls the model."""
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    train_student.main(arguments(folder, "--per_device_train_batch_size=2", "--token_weight=0.3"))
    assert_one_exact_step(folder, token_weight=0.3)


def test_keep_chooses_the_rows(folder, capsys):
    kept = write_jsonl("kept.jsonl", [{"record": 1}, {"record": 2}])
    train_student.main(arguments(folder, f"--keep={kept}"))
    assert_one_exact_step(folder, rows=read_rows(folder / "data")[1:3])
    with pytest.raises(SystemExit):
        train_student.main(arguments(folder, f"--keep={write_jsonl('none.jsonl', [])}"))
    assert "--keep leaves no row" in capsys.readouterr().err


def test_the_recipe_for_rejection_sampling_ends_in_a_student(folder):
    *steps, training = recipe(folder / "student")
    for words in steps:
        run_step(words)
    train_student.main([*map(str, training[2:]), *ONE_STEP])
    before, after = (model.lm_head.weight for model in (load(folder / "student"), load("trained")))
    assert not torch.equal(before, after)


def test_and_on_two_ranks(folder):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--standalone", "--local-addr=127.0.0.1", Path(train_student.__file__)]
    split = ["--per_device_train_batch_size=1", "--gradient_accumulation_steps=2"]
    env = {"PYTHONPATH": ROOT / "src/python", "GLOO_SOCKET_IFNAME": "lo"}
    run([*launch, *arguments(folder, *split)], env=env)
    assert_one_exact_step(folder)


@pytest.mark.filterwarnings("ignore:`compute_loss_func` is deprecated")
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [SFTTrainer, Trainer])
def test_and_in_a_stock_trainer(folder, kind, packed):
    rows = Dataset(folder / "data")
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 1, "max_grad_norm": 0}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    settings |= {"use_cpu": True, "bf16": False, "remove_unused_columns": False}
    if kind is SFTTrainer:
        rows = rows.as_hf_dataset()
        config = SFTConfig("trained", dataset_kwargs={"skip_prepare_dataset": True}, **settings)
    else:
        config = TrainingArguments("trained", **settings)
    trainer = kind(
        load(folder / "student"),
        config,
        train_dataset=rows,
        eval_dataset=rows,
        data_collator=partial(trainer_collate, packed=packed),
        compute_loss_func=trainer_loss,
    )
    before = trainer.evaluate()["eval_loss"]
    assert trainer.train().training_loss == pytest.approx(before, rel=1e-4)
    trainer.save_model()
    assert_one_exact_step(folder)


def test_a_mask_that_is_mapped_onto_the_rows_reaches_the_batch(folder):
    rows = Dataset(folder / "data").as_hf_dataset()
    masked = rows.map(lambda row: {"labels": [*row["input_ids"][:-1], -100], "index": 0})
    whole, less = (trainer_collate(list(own))["shift_labels"] != -100 for own in (rows, masked))
    assert (whole.sum(1) - less.sum(1)).tolist() == [1] * 4
    assert [labels[-1] for labels in masked["labels"]] == [-100] * 4
