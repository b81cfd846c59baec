"""One process, which Lightning's own launcher makes two."""

import sys

import lightning
import torch

import shardtool
from tests.adapters.job import STEPS, Job, refusal


def ids_in(batch):
    """A Loader's batch or a Reader's."""
    return batch["id"] if isinstance(batch, dict) else torch.tensor([sample["id"] for sample in batch])


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.numbers, self.validations = [], [], []

    def training_step(self, batch, number):
        ids = ids_in(batch)
        self.seen.append(ids.tolist())
        self.numbers.append((self.current_epoch, number))
        return (self.weight * ids).mean()

    def on_validation_start(self):
        self.validations.append([])

    def validation_step(self, batch, number):
        self.validations[-1].append(batch["id"].tolist())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class SaveAt(lightning.Callback):
    """Saves whenever a hook runs, under the number of steps taken."""

    def __init__(self, hook, folder):
        setattr(self, hook, lambda trainer, *_: trainer.save_checkpoint(folder / f"{trainer.global_step}.ckpt"))


def make_trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(accelerator="cpu", enable_checkpointing=False, **quiet, **options)


def fit(job, name, resume=None, **options):
    loaders = shardtool.Loader(job.reader(), **options), shardtool.Loader(job.reader(remainder="mask", shuffle=False))
    saving = SaveAt("on_train_batch_end", job.folder / name)
    trainer = make_trainer(devices=2, strategy="ddp", max_epochs=2, val_check_interval=3, callbacks=[saving])
    model = Model()
    trainer.fit(model, *loaders, ckpt_path=resume and job.folder / resume)
    return model


class OneDataRank(lightning.pytorch.strategies.DDPStrategy):
    """Says of itself what a tensor-parallel strategy would."""

    distributed_sampler_kwargs = {"num_replicas": 1, "rank": 0}


def fit_as_peers(reader):
    model = Model()
    make_trainer(devices=2, strategy=OneDataRank(), max_epochs=1).fit(model, shardtool.Loader(reader))
    return model.seen


if __name__ == "__main__":
    job = Job(sys.argv[1])
    unbroken = fit(job, "first", num_workers=1, persistent_workers=True)
    results = {
        "unbroken": unbroken.seen,
        "validations": unbroken.validations,
        "mid-epoch": fit(job, "second", "first/2.ckpt").seen,
        "epoch end": fit(job, "third", f"first/{STEPS}.ckpt").seen,
        "twice": fit(job, "fourth", f"third/{STEPS + 3}.ckpt").seen,
        "peers": fit_as_peers(job.reader(rank=0, world_size=1)),
        "peers, untold": refusal(lambda: fit_as_peers(job.reader())),
    }
    job.report(torch.distributed.get_rank(), results)
    torch.distributed.barrier()
