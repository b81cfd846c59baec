"""Trainer, TRL, accelerate and the streams over batches that vary in size, on any number of processes."""

import sys

import accelerate
import torch
import transformers

import shardtool
from shardtool.adapters.datasets import as_iterable_dataset
from shardtool.adapters.transformers import Trainer
from shardtool.adapters.webdataset import as_pipeline
from tests.adapters.job import Job, refusal
from tests.adapters.language import arguments, tiny
from tests.adapters.programs.ddp import first_batch
from tests.adapters.programs.fine_tuning import trl_trainer, weights
from tests.adapters.programs.hugging_face import labelled, make_trainer, seen_by_metrics
from tests.adapters.varying import CASES, DESCENT, changed_reader, reader_of, tokens_of
from tests.support.data import flat
from tests.support.tokenizers import bytewise


def trained(job, case):
    """The ids of the batches of each run, and the samples that its speed was worked out from."""

    def train(name, resume=None, **options):
        size = {"per_device_train_batch_size": CASES[case].get("batch_size", 8)}
        options = size | {"gradient_accumulation_steps": 2, "save_steps": 2} | options
        trainer = make_trainer(job.folder / case / name, reader_of(job, case, transform=labelled), **options)
        metrics = trainer.train(resume and str(job.folder / case / resume)).metrics
        trainer.accelerator.wait_for_everyone()
        return {"seen": trainer.model.seen, "samples": metrics["train_samples_per_second"] * metrics["train_runtime"]}

    return {
        "unbroken": train("first"),
        "resumed": train("second", "first/checkpoint-2", dataloader_num_workers=2, save_strategy="no"),
        "cut short": train("third", max_steps=1, save_strategy="no"),
    }


def evaluated(job, case):
    reader = reader_of(job, case, transform=labelled, with_origin=True)
    size = CASES[case].get("batch_size", 8)
    trainer = make_trainer(
        job.folder / "out", evaluate=reader, metrics=seen_by_metrics, per_device_eval_batch_size=size
    )
    metrics, output = trainer.evaluate(), trainer.predict(reader)
    return {
        "loss": metrics["eval_loss"],
        "labels": metrics["eval_labels"],
        "predicted": output.predictions[:, 0].tolist(),
        "rows": [each["__row__"] for each in trainer.origins],
        "steps": [
            metrics["eval_steps_per_second"] * metrics["eval_runtime"],
            output.metrics["test_steps_per_second"] * output.metrics["test_runtime"],
        ],
    }


class Averaging(torch.nn.Module):
    """Its loss is the mean over its batch, and it knows nothing of the other batches."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))

    def forward(self, ids, labels):
        return {"loss": (self.weight - ids).square().mean()}


class Ignoring(Averaging):
    """Like BERT and Whisper, it takes `num_items_in_batch` among its keywords, and makes no use of it."""

    def forward(self, ids, labels, **keywords):
        return super().forward(ids, labels)


class Dividing(Averaging):
    """It does use it."""

    def forward(self, ids, labels, **keywords):
        return {"loss": (self.weight - ids).square().sum() / keywords["num_items_in_batch"]}


def descended(job, case, tokenizer):
    """For each kind of loss: its value, that of the first step over two batches from each rank, and the new weights."""
    import shardtool.adapters.trl

    def step(trainer):
        loss = trainer.evaluate()["eval_loss"]
        return {"loss": loss, "step's loss": trainer.train().training_loss, "weights": weights(trainer)}

    def stock(model, transform):
        reader = reader_of(job, case, transform=transform)
        return Trainer(model, arguments(job.folder / "out", **options), train_dataset=reader, eval_dataset=reader)

    def with_trl(method, transform):
        reader = reader_of(job, case, transform=transform)
        return trl_trainer(shardtool.adapters.trl, method, job.folder / "out", reader, reader, tokenizer, **options)

    size = CASES[case].get("batch_size", 8)
    # Trainer averages the ranks' losses only as it logs them.
    options = DESCENT | {"batch_size": size, "per_device_eval_batch_size": size, "logging_steps": 1}
    return {
        "tokens": step(stock(tiny(), tokens_of)),
        "samples": step(stock(Averaging(), labelled)),
        "ignored count": step(stock(Ignoring(), labelled)),
        "used count": step(stock(Dividing(), labelled)),
        "SFT": step(with_trl("SFT", tokens_of)),
        "DPO": step(with_trl("DPO", preference_of)),
    }


def preference_of(sample):
    return {"prompt": f"{sample['id']}?", "chosen": " " + "a" * sample["length"], "rejected": f" No {sample['id']}"}


def gathered(job, case):
    """The ids that accelerate gathers in each step. A new process would not have its gathers wrapped yet."""
    operations = accelerate.utils.operations
    operations._gpu_gather = getattr(operations._gpu_gather, "args", [operations._gpu_gather])[0]
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(shardtool.Loader(reader_of(job, case)))
    return flat(accelerator.gather_for_metrics(batch["id"]).tolist() for batch in loader)


def streamed(job):
    """How many batches each stream gives, or its refusal."""

    def steps(case, size=4, stream=as_iterable_dataset, workers=0, **options):
        batches = torch.utils.data.DataLoader(stream(reader_of(job, case, **options)), size, num_workers=workers)
        count = []
        return refusal(lambda: count.extend(1 for _ in batches)) or len(count)

    return {
        "unsafe": [
            steps("budget"),
            steps("budget", remainder="mask"),
            steps("budget", 3, as_pipeline, workers=2),
            steps("excluded", 3),
            steps("excluded", remainder="pad"),
        ],
        "safe": [
            steps("budget", 3),
            steps("budget", 3, as_pipeline),
            steps("sized", remainder="pad"),
            steps("sized", stream=as_pipeline, workers=2, remainder="mask"),
            steps("excluded", remainder="mask"),
        ],
    }


def as_peers(job):
    """The two processes are one data rank, which Trainer knows only once it is made."""
    reader = reader_of(Job(job.folder / "solo"), "budget", transform=labelled)
    trainer = make_trainer(job.folder / "out", reader, num_train_epochs=1, save_strategy="no")
    trainer.get_tp_size = lambda: 2
    trainer.train()
    return trainer.model.seen


def with_one_sample_a_step(job):
    """The first rank has one more batch than the second has samples."""
    reader = shardtool.Reader(job.folder / "alike.json", local=job.local, batch_budget=1, transform=labelled)
    trainer = make_trainer(job.folder / "out", reader, num_train_epochs=1, save_strategy="no")
    trainer.train()
    return flat(trainer.model.seen)


def after_a_change(job):
    """The batches of a run from the change on, and of one that resumes that after its first step."""

    def train(name, resume):
        reader = changed_reader(job, transform=labelled)
        trainer = make_trainer(job.folder / name, reader, gradient_accumulation_steps=2)
        steps = trainer.train(str(job.folder / resume)).global_step
        trainer.accelerator.wait_for_everyone()
        return {"seen": trainer.model.seen, "steps": steps}

    return [train("after", "before/checkpoint-1"), train("again", "after/checkpoint-2")]


if __name__ == "__main__":
    job, state = Job(sys.argv[1]), accelerate.PartialState(cpu=True)
    rank = state.process_index
    transformers.logging.set_verbosity_error()
    tokenizer = bytewise(job.folder / f"tokenizer-{rank}", "marked")
    results = {
        case: {
            "gathered": gathered(job, case),
            "trained": trained(job, case),
            "evaluated": evaluated(job, case),
            "descended": descended(job, case, tokenizer),
        }
        for case in CASES
    }
    if state.num_processes > 1:
        results |= {"streamed": streamed(job), "peers": as_peers(job), "singly": with_one_sample_a_step(job)}
        results["changed"] = after_a_change(job)
        results["budgets"] = first_batch(reader_of(job, "budget", batch_budget=60 + rank))
        other = shardtool.Reader(job.folder / ["alike.json", "lengths.json"][rank], local=job.local, batch_size=4)
        results["buckets"] = first_batch(other)
    job.report(rank, results)
    state.wait_for_everyone()
    state.destroy_process_group()
