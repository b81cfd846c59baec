"""TRL's trainers and a checkpoint on SIGTERM, on any number of processes."""

import os
import signal
import sys
import time

import torch
import transformers

import shardtool
from shardtool.adapters.transformers import Trainer
from tests.adapters.job import Job, refusal
from tests.adapters.language import arguments, tiny
from tests.support.tokenizers import bytewise

PAIRS = 9  # On two ranks with batches of 2, the ranks differ in their last steps.


def chat(number):
    return [
        {"role": "user", "content": f"{number}?" * (1 + number % 3)},
        {"role": "assistant", "content": "a" * number},
    ]


def preference(number):
    question, answer = chat(number)
    return {"prompt": [question], "chosen": [answer], "rejected": [{"role": "assistant", "content": f"No {number}"}]}


def as_chat(row):
    return {"messages": row["prompt"] + row["chosen"]}


def trl_trainer(library, method, output, train, evaluate, tokenizer, model=None, keywords=None, **options):
    """`library` is trl or its adapter, and `method` is SFT or DPO."""
    import trl

    args = arguments(output, getattr(trl, f"{method}Config"), **{"learning_rate": 1e-2} | options)
    keywords = {"ref_model": tiny(seed=1)} if method == "DPO" else keywords or {}
    return getattr(library, f"{method}Trainer")(
        model or tiny(), args=args, train_dataset=train, eval_dataset=evaluate, processing_class=tokenizer, **keywords
    )


class Terminating(transformers.TrainerCallback):
    """Sends this process SIGTERM at one event of the second step, and waits until Trainer has taken note."""

    def __init__(self, trainer, event):
        (self.manager,) = (
            each.jit_manager for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")
        )
        self.manager.kill_wait, self.is_sent = 0, False
        setattr(self, event, self.terminate)

    def terminate(self, args, state, control, **_):
        if state.global_step == 1 and not self.is_sent:
            self.is_sent = True
            os.kill(os.getpid(), signal.SIGTERM)
            while not self.manager.is_checkpoint_requested:
                time.sleep(0.001)


def weights(trainer):
    return torch.cat([each.detach().flatten() for each in trainer.model.parameters()]).tolist()


def with_sigterm(job, output, event, transform=None, is_signalled=True, **options):
    """The checkpoints that it left, and whether the resumed run ends with the weights of an unbroken one."""

    def trainer(name):
        args = arguments(output / name, batch_size=2, enable_jit_checkpoint=True, num_train_epochs=2, **options)
        return Trainer(tiny("gpt2"), args, train_dataset=job.reader(2, transform=transform))  # It has dropout.

    unbroken = trainer("unbroken")
    unbroken.train()
    stopped = trainer("broken")
    if is_signalled:
        stopped.callback_handler.callbacks.insert(0, Terminating(stopped, event))
    stopped.train()
    stopped.accelerator.wait_for_everyone()
    saved = [path.name for path in (output / "broken").glob("checkpoint-*")]
    stopped.accelerator.wait_for_everyone()
    resumed = trainer("broken")
    resumed.train(resume_from_checkpoint=True)
    return saved, weights(resumed) == weights(unbroken)


def with_trl(job, method, tokenizer, transform=None, **options):
    import shardtool.adapters.trl

    def trainer(name, remainder=None, batch_size=2, **more):
        reader = job.reader(batch_size, transform=transform, remainder=remainder)
        output, more = (
            job.folder / method / name,
            {"batch_size": batch_size, "per_device_eval_batch_size": batch_size, **options, **more},
        )
        return trl_trainer(shardtool.adapters.trl, method, output, reader, reader, tokenizer, **more)

    saving = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = trainer("unbroken", **saving), trainer("resumed", **saving, dataloader_num_workers=1)
    evaluated = unbroken.evaluate()
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    resumed.train(str(job.folder / method / "unbroken" / "checkpoint-2"))
    results = {"evaluated": evaluated, "weights": weights(unbroken), "resumed": weights(resumed)}
    # One step of plain descent over all samples. Except in "even", the second rank's last batch has none.
    for name, remainder, size in ("whole", "mask", 2), ("even", None, 2), ("singly", None, 1):
        whole = trainer(name, remainder, size, gradient_accumulation_steps=5, optim="sgd", max_grad_norm=0)
        results[f"{name}, evaluated"] = whole.evaluate()["eval_loss"]
        whole.train()
        results[name] = weights(whole)
    return results


def with_fsdp(job, is_probed):
    """The losses of a plain loop."""
    from torch.distributed.fsdp import fully_shard

    collate, model, losses = shardtool.packed_collator(tiny()), fully_shard(tiny()), []
    collate = shardtool.packed_collator(model) if is_probed else collate
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    for batch in shardtool.Loader(job.reader(2), collate_fn=collate):
        losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [each.item() for each in losses]


def tokens(row):
    return {"input_ids": list(row["rejected"][0]["content"].encode())}


if __name__ == "__main__":
    job, rank = Job(sys.argv[1]), int(os.environ["RANK"])
    tokenizer = bytewise(job.folder / f"tokenizer-{rank}", "marked")
    splitting = arguments(job.folder / "split", accelerator_config={"split_batches": True})
    results = {
        "split": refusal(Trainer(tiny(), splitting, train_dataset=job.reader()).train),
        "SFT": with_trl(job, "SFT", tokenizer, as_chat, assistant_only_loss=True),
        "DPO": with_trl(job, "DPO", tokenizer),
        "packs": with_trl(Job(job.folder / "packs"), "SFT", tokenizer),
        "fsdp": [with_fsdp(Job(job.folder / "packs"), is_probed) for is_probed in (False, True)],
        "sigterm": with_sigterm(job, job.folder / "jit", "on_optimizer_step", tokens, is_signalled=rank == 1),
    }
    job.report(rank, results)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
