"""Validation and prediction with no option, under Lightning and Fabric, on any number of processes."""

import os
import sys

import lightning
import torch
import torchmetrics

import shardtool
from tests.adapters.job import Job, refusal
from tests.adapters.programs.lightning_fit import Model, make_trainer


class Measuring(Model):
    """Each sample's value is its id squared."""

    def __init__(self):
        super().__init__()
        self.metric = torchmetrics.MeanMetric()

    def training_step(self, batch, number):
        self.log("trained", batch["id"].float().square().mean(), on_step=False, on_epoch=True, sync_dist=True)
        return super().training_step(batch, number)

    def validation_step(self, batch, number):
        values = batch["id"].float().square()
        self.metric.update(values)
        self.log("metric", self.metric)
        self.log("synced", values.mean(), sync_dist=True)
        self.log("sized", values.mean(), sync_dist=True, batch_size=len(values))
        self.log("own", values.mean())

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"]


def measured(job, batch_size, **options):
    def loader():
        return shardtool.Loader(job.reader(batch_size))

    def trainer():
        return make_trainer(max_epochs=2, **options)

    fitted = trainer()
    fitted.fit(Measuring(), loader(), loader())
    return {
        "fit": {name: value.item() for name, value in fitted.callback_metrics.items()},
        "validate": trainer().validate(Measuring(), loader(), verbose=False)[0],
        "test": trainer().test(Measuring(), loader(), verbose=False)[0],
        "predict": torch.cat(trainer().predict(Measuring(), loader())).tolist(),
    }


def with_fabric(job):
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    ids = torch.cat([batch["id"] for batch in fabric.setup_dataloaders(shardtool.Loader(job.reader()))])
    joined = torchmetrics.CatMetric()
    joined.update(ids)
    return {
        "counts": fabric.all_gather(len(ids)).tolist(),
        "first": fabric.all_gather(ids[:3]).tolist(),
        "all": refusal(lambda: fabric.all_gather(ids)),
        "joined": sorted(joined.compute().tolist()),
    }


if __name__ == "__main__":
    job = Job(sys.argv[1])
    results = measured(job, 4, devices=2, strategy="ddp")
    job.report(int(os.environ["LOCAL_RANK"]), results | {"fabric": with_fabric(job)})
    torch.distributed.barrier()
