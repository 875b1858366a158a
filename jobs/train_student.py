"""Trains a student on llmbatch's output with Transformers' Trainer.

    python jobs/train_student.py --student DIR --data answers.logprobs --output_dir trained

It takes all of TrainingArguments, and runs under torchrun as it is.
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
    set_seed,
)

import llmbatch


@dataclass
class Options:
    student: str
    data: list[str]
    # JSON Lines that name the rows to train on, as Dataset.keep takes them.
    keep: str | None = None
    # These four are kd_loss's.
    divergence: Literal["forward", "reverse", "jsd"] = "forward"
    beta: float | None = None
    tail: Literal["bucket", "renormalize", "draws", "sampled"] = "bucket"
    temperature: float = 1.0
    # The share of the loss that is plain cross-entropy on the tokens.
    token_weight: float = 0.0


class StudentTrainer(Trainer):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(data_collator=llmbatch.collate, **arguments)
        self.options = options
        self.args.remove_unused_columns = False
        # Trainer then counts the targets of a whole step, over its micro-batches and ranks, so
        # that each target weighs the same however they are split.
        self.model_accepts_loss_kwargs = True
        self.args.average_tokens_across_devices = True

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        # Without torchrun, Trainer repeats the count for each GPU that it sees.
        options, count = self.options, num_items_in_batch.flatten()[0]
        output = model(inputs["input_ids"], inputs["attention_mask"], use_cache=False)
        loss = torch.zeros((), device=output.logits.device)
        if options.token_weight > 0:
            logits, labels = output.logits.flatten(0, 1), inputs["labels"].roll(-1, 1).flatten()
            total = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
            loss += options.token_weight * total / count
        if options.token_weight < 1:
            # The square keeps the gradient's size the same at any temperature.
            loss += (
                (1 - options.token_weight)
                * options.temperature**2
                * llmbatch.kd_loss(
                    output.logits,
                    inputs,
                    divergence=options.divergence,
                    beta=options.beta,
                    tail=options.tail,
                    temperature=options.temperature,
                    target_count=count,
                )
            )
        loss *= self.accelerator.num_processes  # the ranks' gradients are averaged, not added
        return (loss, output) if return_outputs else loss


def main(words: list[str] | None = None) -> None:
    groups: list[Any] = [Options, TrainingArguments]
    parser = HfArgumentParser(groups, description=__doc__)
    options, arguments = parser.parse_args_into_dataclasses(words)
    if not 0 <= options.token_weight <= 1:
        parser.error("--token_weight must be from 0 to 1")
    set_seed(arguments.seed)
    rows = llmbatch.Dataset(options.data)
    if options.keep is not None:
        rows = rows.keep(options.keep)
    if len(rows) == 0:
        parser.error("--keep leaves no row" if options.keep else "--data has no row")
    tokenizer = AutoTokenizer.from_pretrained(options.student)
    rows.check_tokenizer(tokenizer)
    # Small updates would be lost in bfloat16 weights; --bf16 keeps these and computes in it.
    model = AutoModelForCausalLM.from_pretrained(options.student, dtype=torch.float32)
    trainer = StudentTrainer(
        options, model=model, args=arguments, train_dataset=rows, processing_class=tokenizer
    )
    trainer.train(arguments.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
