"""accelerate and Trainer on two processes. They share a launch because their imports are slow."""

import json
import sys

import accelerate
import torch
import transformers

import shardtool
from shardtool.adapters.datasets import as_iterable_dataset
from shardtool.adapters.transformers import Trainer
from shardtool.adapters.webdataset import as_pipeline
from tests.adapters.job import BATCH_SIZE, STEPS, Job, refusal
from tests.adapters.programs.plain_loop import Recorder


class Model(torch.nn.Module):
    """Each sample's loss is its id squared, and its logit is its id. Like real models, it takes any keyword."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.seen, self.keywords = [], set()

    def forward(self, ids, labels, num_items_in_batch=None, **keywords):
        self.keywords |= set(keywords)
        if self.training:
            self.seen.append(ids.tolist())
        loss = (ids.double() ** 2).sum() / (len(ids) if num_items_in_batch is None else num_items_in_batch)
        return {"loss": loss.float() + 0 * self.weight.sum(), "logits": ids[:, None].float()}


def labelled(sample):
    return {"ids": sample["id"], "labels": sample["id"]}


def labelled_columns(batch):
    return {"ids": batch["id"], "labels": batch["id"], "__index__": batch["__index__"]}


COLUMNS = {"batch_format": "numpy", "with_index": True, "transform": labelled_columns}


def odd_only(sample):
    return labelled(sample) if sample["id"] % 2 else None


def seen_by_metrics(prediction):
    return {"labels": sorted(prediction.label_ids.tolist()), "logits": sorted(prediction.predictions[:, 0].tolist())}


def make_trainer(output, train=None, evaluate=None, kind=Trainer, metrics=None, collator=None, **arguments):
    defaults = {"per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 2, "save_steps": 1, "use_cpu": True}
    args = transformers.TrainingArguments(output, disable_tqdm=True, **defaults | arguments)
    return kind(
        model=Model(),
        args=args,
        train_dataset=train,
        eval_dataset=evaluate,
        compute_metrics=metrics,
        data_collator=collator,
    )


def with_trainer(job):
    def train(name, resume=None, columns=False, **arguments):
        reader = job.reader(**COLUMNS) if columns else job.reader(transform=labelled)
        trainer = make_trainer(job.folder / name, reader, reader, **arguments)
        trainer.train(resume and str(job.folder / resume))
        trainer.accelerator.wait_for_everyone()
        return trainer.model.seen

    def evaluate(**options):
        reader = job.reader(**{"transform": labelled, "with_origin": True} | options)
        trainer = make_trainer(job.folder / "eval", evaluate=reader, metrics=seen_by_metrics)
        predicted = trainer.predict(reader).predictions[:, 0].tolist()
        return {"predicted": predicted, "rows": [each["__row__"] for each in trainer.origins]} | trainer.evaluate()

    def stock(dataset, **arguments):
        return refusal(make_trainer(job.folder / "stock", dataset, kind=transformers.Trainer, **arguments).train)

    reader = job.reader(transform=labelled)
    streaming = {"max_steps": 2, "accelerator_config": {"dispatch_batches": False}}
    return {
        "unbroken": train("first", eval_strategy="steps", eval_steps=4),
        "mid-epoch": train("second", "first/checkpoint-2", dataloader_num_workers=1),
        "epoch end": train("third", f"first/checkpoint-{STEPS}"),
        "twice": train("fourth", f"third/checkpoint-{STEPS + 3}"),
        "accumulating": train("fifth", gradient_accumulation_steps=4),
        "accumulating, resumed": train("sixth", "fifth/checkpoint-1", gradient_accumulation_steps=4),
        "columns": train("seventh", "first/checkpoint-2", columns=True, dataloader_num_workers=1),
        "state": json.loads((job.folder / "first/checkpoint-2/shardtool_state.json").read_text()),
        "evaluated": {name: evaluate(remainder=name) for name in ("even", "pad", "mask", "drop", "keep")}
        | {"peers": evaluate(local_rank=0, ranks_per_node=1), "skipping": evaluate(transform=odd_only)}
        | {"columns": evaluate(**COLUMNS)},
        "keep": refusal(make_trainer(job.folder / "keep", job.reader(remainder="keep")).train),
        "stock": [
            stock(reader),
            stock(shardtool.Loader(reader)),
            stock(as_iterable_dataset(reader), **streaming),
            stock(as_iterable_dataset(reader).shuffle(seed=0), **streaming),
            stock(as_pipeline(reader), **streaming),
        ],
    }


def with_layout(job, dimension):
    """The two processes are one data rank. The small model needs no real splitting for that."""

    def trainer(reader):
        made = make_trainer(job.folder / dimension, reader, reader, metrics=seen_by_metrics, save_strategy="no")
        setattr(made, f"get_{dimension}_size", lambda: 2)
        return made

    peers = trainer(job.reader(transform=labelled))
    peers.train()
    told = trainer(job.reader(transform=labelled, rank=torch.distributed.get_rank(), world_size=2))
    return {"seen": peers.model.seen, "labels": peers.evaluate()["eval_labels"], "told": refusal(told.train)}


def two_tokens(sample):
    return {"input_ids": [sample["id"], 1], "labels": [sample["id"], 1]}


def record_first_tokens(model):
    seen = []

    def note(module, arguments, keywords):
        if module.training:
            seen.append(keywords["input_ids"][:, 0].tolist())

    model.register_forward_pre_hook(note, with_kwargs=True)
    return seen


def with_tensor_parallelism(job):
    """A real language model, whose layers are split between the two processes."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    kind, saved = transformers.LlamaForCausalLM, job.folder / "llama"
    kind(transformers.LlamaConfig(vocab_size=64, **sizes)).save_pretrained(saved)
    torch.distributed.barrier()
    model = kind.from_pretrained(saved, distributed_config=transformers.DistributedConfig(tp_size=2))
    seen = record_first_tokens(model)
    accelerate.ParallelismConfig._validate_accelerator = lambda *_: None  # It would insist on GPUs.
    options = {"per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 1, "save_strategy": "no", "use_cpu": True}
    args = transformers.TrainingArguments(job.folder / "tp", **options)
    Trainer(model=model, args=args, train_dataset=job.reader(transform=two_tokens)).train()
    return seen


def with_accelerate(job):
    def train(name, resume=None):
        accelerator = accelerate.Accelerator(cpu=True)
        model, loader = accelerator.prepare(Recorder(), shardtool.Loader(job.reader()))
        accelerator.register_for_checkpointing(loader)
        if resume:
            accelerator.load_state(job.folder / resume)
        for epoch in range(loader.epoch, 2):
            loader.set_epoch(epoch)
            for batch in loader:
                accelerator.backward(model(batch["id"]))
                accelerator.save_state(job.folder / name / str(len(model.module.seen)))
        accelerator.wait_for_everyone()
        return model.module.seen

    accelerator = accelerate.Accelerator(cpu=True)
    dispatched = accelerator.prepare(torch.utils.data.DataLoader(as_pipeline(job.reader()), batch_size=BATCH_SIZE))
    return {
        "unbroken": train("a"),
        "mid-epoch": train("b", "a/2"),
        "epoch end": train("c", f"a/{STEPS}"),
        "twice": train("d", "c/3"),
        "reader": [[sample["id"] for sample in batch] for batch in accelerator.prepare(job.reader())],
        "wrapped": refusal(lambda: list(accelerator.prepare(torch.utils.data.DataLoader(job.reader())))),
        # Only the first process reads, and it raises before it has sent anything to the others.
        "dispatched": accelerator.is_main_process and refusal(lambda: list(dispatched)),
        "skipped": refusal(lambda: list(accelerator.skip_first_batches(shardtool.Loader(job.reader()), 1))),
        "unprepared": [sample["id"] for sample in as_pipeline(job.reader())],
    }


if __name__ == "__main__":
    job = Job(sys.argv[1])
    results = {"trainer": with_trainer(job), "accelerate": with_accelerate(job)}
    results["layouts"] = {dimension: with_layout(job, dimension) for dimension in ("tp", "cp", "sp")}
    results["tensor parallel"] = with_tensor_parallelism(job)
    job.report(torch.distributed.get_rank(), results)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
