"""The frameworks train a run with a budget to its end, through changes, and no further."""

import itertools

import pytest

import shardtool
from tests.support.data import flat
from tests.support.selections import readers_of, scored

torch, transformers, lightning = map(pytest.importorskip, ("torch", "transformers", "lightning"))
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

from shardtool.adapters.transformers import Trainer  # noqa: E402
from shardtool.adapters.transformers.checkpoints import save_state  # noqa: E402


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, id):
        self.seen.append(id.tolist())
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(batch["id"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_trainer(reader, folder, resumes, steps=None, epochs=1):
    """Returns the ids of each step. The learning rate must reach 0 with the run's last step."""

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == steps

    size, model = {"per_device_train_batch_size": reader.batch_size}, Model()
    length = {"num_train_epochs": epochs} if epochs else {}
    args = transformers.TrainingArguments(folder, use_cpu=True, save_steps=1, report_to=[], **size, **length)
    trainer = Trainer(model, args, train_dataset=reader, callbacks=[Stop()])
    trainer.train(resume_from_checkpoint=resumes)
    assert (trainer.lr_scheduler.get_last_lr()[0] == 0) == (steps is None)
    return model.seen


def with_lightning(reader, folder, resumes, steps=None, epochs=1):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer, model = lightning.Trainer(accelerator="cpu", max_epochs=epochs, max_steps=steps or -1, **quiet), Model()
    trainer.fit(model, shardtool.Loader(reader), ckpt_path=folder / "last.ckpt" if resumes else None)
    if model.seen:
        trainer.save_checkpoint(folder / "last.ckpt")
    return model.seen


@pytest.mark.parametrize("train", [with_trainer, with_lightning])
@pytest.mark.parametrize(("before", "after"), [(8, 4), pytest.param(4, 8, marks=pytest.mark.slow)])
def test_a_run_is_trained_once_through_other_ranks_batches_and_lengths(tmp_path, train, before, after):
    path, data = tmp_path / "run.json", scored(tmp_path)
    shardtool.plan(data, output=path, nodes=2, samples=88, max_passes=1)
    others = readers_of(path, tmp_path, batch_size=4)
    seen = [[each["id"] for each in batch] for reader in others for batch in itertools.islice(reader, 2)]
    state = others[0].state_dict()

    def launch(batch_size, resumes=True, **options):
        (reader,) = readers_of(path, tmp_path, None, batch_size)
        seen.extend(train(reader, tmp_path / "out", resumes, **options))
        return reader

    # The framework's checkpoint is that of two steps, and its state is then replaced by that of the two ranks.
    shardtool.plan(data, output=tmp_path / "first.json", world_size=1, samples=96)
    (first,) = readers_of(tmp_path / "first.json", tmp_path, None, 4)
    with pytest.raises(shardtool.Error, match=r"would go past its end: pass \w+_epochs=1"):
        train(first, tmp_path / "out", False, epochs=None)
    train(first.variant(batch_size=4, remainder="even", transform=None), tmp_path / "out", False, steps=2)
    if train is with_trainer:
        save_state(tmp_path / "out/checkpoint-2", state)
    else:
        checkpoint = torch.load(tmp_path / "out/last.ckpt")
        checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = [state]
        torch.save(checkpoint, tmp_path / "out/last.ckpt")

    shardtool.plan(previous=path, output=path, resume=state, world_size=1, samples=96)
    with pytest.raises(shardtool.Error, match="carries on a run that is under way"):
        launch(4, resumes=False)
    launch(before, steps=4)
    reader = launch(after)
    assert len(reader) == len(seen) - 2 and len(flat(seen)) == 96
    launch(after)
    assert len(flat(seen)) == 96
    shardtool.plan(previous=path, output=path, resume=reader.state_dict(), samples=112)
    launch(after)
    assert len(flat(seen)) == len(set(flat(seen))) == 112
