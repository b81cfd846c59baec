"""Lightning over batches that vary in size, on two processes."""

import os
import sys

import torch

import shardtool
from tests.adapters.job import Job
from tests.adapters.programs.lightning_fit import Model, SaveAt, make_trainer
from tests.adapters.varying import CASES, changed_reader, reader_of


class Weighing(Model):
    """Each sample's loss is its id times the weight. It is weighed as the manual says."""

    def training_step(self, batch, number):
        super().training_step(batch, number)
        losses = self.weight * batch["id"]
        return losses.sum() / self.all_gather(len(losses)).float().mean()

    def validation_step(self, batch, number):
        self.log("mean", batch["id"].float().mean(), sync_dist=True, batch_size=len(batch["id"]))

    def predict_step(self, batch):
        return batch["id"]


def results_of(job, case):
    def loader(**options):
        return shardtool.Loader(reader_of(job, case), **options)

    def trainer(**options):
        return make_trainer(devices=2, strategy="ddp", max_epochs=2, **options)

    def fit(name, resume=None, **options):
        model, saving = Weighing(), SaveAt("on_train_batch_end", job.folder / case / name)
        trainer(callbacks=[saving]).fit(model, loader(**options), ckpt_path=resume and job.folder / case / resume)
        return {"seen": model.seen, "weight": model.weight.item()}

    return {
        "unbroken": fit("first"),
        "resumed": fit("second", "first/3.ckpt", num_workers=1),
        "mean": trainer().validate(Weighing(), loader(), verbose=False)[0]["mean"],
        "predicted": torch.cat(trainer().predict(Weighing(), loader())).tolist(),
    }


def after_a_change(job):
    """The batches of a run from the change on, and of those that resume it after one step and after two."""

    def fit(name, resume):
        model, saving = Model(), SaveAt("on_train_batch_end", job.folder / name)
        trainer = make_trainer(devices=2, strategy="ddp", max_epochs=2, callbacks=[saving])
        trainer.fit(model, shardtool.Loader(changed_reader(job)), ckpt_path=job.folder / resume)
        return model.seen

    return [fit("fitted", "before/1.ckpt"), fit("refitted", "fitted/2.ckpt"), fit("refitted", "fitted/3.ckpt")]


if __name__ == "__main__":
    job = Job(sys.argv[1])
    results = {case: results_of(job, case) for case in CASES if "remainder" not in CASES[case]}
    job.report(int(os.environ["LOCAL_RANK"]), results | {"changed": after_a_change(job)})
    torch.distributed.barrier()
