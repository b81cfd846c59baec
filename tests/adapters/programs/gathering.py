"""Validation and prediction with no option, under accelerate and Trainer, on any number of processes."""

import sys

import accelerate
import torch

import shardtool
from shardtool.adapters.datasets import as_iterable_dataset
from shardtool.adapters.transformers import Trainer
from shardtool.adapters.webdataset import as_pipeline
from tests.adapters.job import Job, refusal
from tests.adapters.language import arguments, tiny
from tests.adapters.programs.ddp import first_batch
from tests.adapters.programs.fine_tuning import weights
from tests.adapters.programs.hugging_face import labelled, make_trainer, seen_by_metrics
from tests.support.data import flat


def gathered(job, batch_size):
    """The ids that each way of gathering returns."""
    accelerator = accelerate.Accelerator(cpu=True)
    loader = accelerator.prepare(shardtool.Loader(job.reader(batch_size)))

    def by_step(gather):
        return sorted(flat(gather(batch["id"]).tolist() for batch in loader))

    results = {
        "for metrics": by_step(accelerator.gather_for_metrics),
        "gather": by_step(accelerator.gather),
        "function": by_step(accelerate.utils.gather),
        "nested": by_step(lambda ids: accelerator.gather_for_metrics((ids.sum(), {"a": ids[:, None]}))[1]["a"][:, 0]),
        "objects": sorted(flat(accelerator.gather_for_metrics(batch["id"].tolist()) for batch in loader)),
        "at the end": sorted(accelerator.gather(torch.cat([batch["id"] for batch in loader])).tolist()),
    }
    for rows in accelerator.prepare(torch.utils.data.DataLoader(range(7), batch_size=4)):
        results["within a stock loader's last step"] = by_step(accelerator.gather_for_metrics)
        last_of_stock = accelerator.gather_for_metrics(rows).tolist()
    assert last_of_stock[-1] == 6  # Its own repeats are still dropped.
    return results


def with_trainer(job, batch_size):
    reader = job.reader(batch_size, transform=labelled)
    trainer = make_trainer(
        job.folder / "out", evaluate=reader, metrics=seen_by_metrics, per_device_eval_batch_size=batch_size
    )
    metrics, predicted = trainer.evaluate(), sorted(trainer.predict(reader).predictions[:, 0].tolist())
    return {"loss": metrics["eval_loss"], "labels": metrics["eval_labels"], "predicted": predicted}


def ragged(sample):
    return {"input_ids": list(range(1, 3 + sample["id"] % 13))}


def language_model(job, batch_size):
    """The loss of an evaluation in one step, and the weights after one step of plain descent over all samples."""
    samples = job.reader().total_samples
    options = {"optim": "sgd", "max_grad_norm": 0, "learning_rate": 1e-2, "gradient_accumulation_steps": samples}
    args = arguments(job.folder / "out", batch_size=batch_size, per_device_eval_batch_size=64, **options)
    trainer = Trainer(tiny(), args, train_dataset=job.reader(batch_size, transform=ragged))
    loss = trainer.evaluate(job.reader(64, transform=ragged))["eval_loss"]
    trainer.train()
    return {"loss": loss, "weights": weights(trainer)}


def batched_streams(job):
    """How many batches each way of batching gives, or its refusal. The ranks have 21 and 20 samples."""

    def steps(batches):
        count = []
        return refusal(lambda: count.extend(1 for _ in batches)) or len(count)

    def dataset(**options):
        return as_iterable_dataset(job.reader(**options))

    def pipeline():
        return as_pipeline(job.reader())

    def loaded(stream, size, **options):
        return torch.utils.data.DataLoader(stream, size, **options)

    unequal = [
        loaded(dataset(), 4),
        loaded(pipeline(), 3, drop_last=True),
        dataset().map(dict).batch(5),
        dataset().iter(4),
        pipeline().batched(4),
        pipeline().batched(7, partial=False),
    ]
    equal = [
        loaded(dataset(), 3),
        loaded(dataset(), 4, drop_last=True),
        loaded(dataset().batch(3), 1),
        loaded(dataset(remainder="pad"), 4),
        loaded(dataset().take(8), 4),
        loaded(pipeline(), 4, num_workers=2),
        pipeline().batched(4).with_epoch(9),
    ]
    return {"unequal": list(map(steps, unequal)), "equal": list(map(steps, equal))}


if __name__ == "__main__":
    job = Job(sys.argv[1])
    tiny_job = Job(job.folder / "tiny")
    results = {
        "gathered": gathered(job, 4),
        "trainer": {"4": with_trainer(job, 4), "1": with_trainer(job, 1), "tiny": with_trainer(tiny_job, 4)},
        "language model": {size: language_model(job, size) for size in (4, 1)},
        "streams": batched_streams(job),
        "refused": [first_batch(reader) for reader in (job.reader(1), tiny_job.reader())],
    }
    job.report(torch.distributed.get_rank(), results)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
