import csv
import itertools
import os
import pickle
import sys

import pytest

import shardtool
from tests.adapters.job import STARTS, Job, rendezvous, run_all
from tests.support.cases import sampled
from tests.support.data import flat

torch = pytest.importorskip("torch")
lightning = pytest.importorskip("lightning")
pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")]

from tests.adapters.programs.lightning_fit import Model, SaveAt, ids_in, make_trainer  # noqa: E402


@pytest.fixture(scope="module")
def reports(job):
    run_all([(job.command("lightning_fit"), {**os.environ, **rendezvous()})])
    return job.reports()


@pytest.mark.parametrize("run", STARTS)
def test_the_model_sees_the_readers_batches(job, reports, run):
    assert [report[run] for report in reports] == [job.expected(rank)[STARTS[run] :] for rank in range(2)]


def test_the_sanity_check_and_each_validation_see_all_their_batches(job, reports):
    for rank, report in enumerate(reports):
        batches = job.expected(rank, epochs=1, shuffle=False, remainder="mask")
        assert report["validations"] == [batches[:2], batches, batches, batches, batches]


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=str)
@sampled(
    ("hook", "validate_every"),
    [
        ("on_train_batch_end", None),
        ("on_train_batch_end", 3),
        ("on_validation_end", 1),
        ("on_train_epoch_start", 3),
        ("on_train_epoch_end", None),
        ("on_train_epoch_end", 3),
    ],
    one_in=2,
)
def test_a_run_may_be_resumed_again_and_again(solo, tmp_path, limit, hook, validate_every):
    batches, numbers = solo.expected(epochs=3), [(epoch, step) for epoch in range(3) for step in range(3)]
    done, checkpoint = 0, None
    while done < 9:
        folder, model = tmp_path / str(done), Model()
        options = {"val_check_interval": validate_every, "num_sanity_val_steps": 0, **limit}
        validation = validate_every and shardtool.Loader(solo.reader())
        trainer = make_trainer(callbacks=[SaveAt(hook, folder)], **options)
        trainer.fit(model, shardtool.Loader(solo.reader()), validation, ckpt_path=checkpoint)
        assert (model.seen, model.numbers) == (batches[done:], numbers[done:])
        done = min((int(path.stem) for path in folder.iterdir() if int(path.stem) > done), default=9)
        checkpoint = folder / f"{done}.ckpt"


@pytest.mark.parametrize("wrap", [shardtool.Loader, lambda reader: reader], ids=["Loader", "Reader"])
@pytest.mark.parametrize("steps", [2, 3, 4])
def test_a_run_that_max_steps_ended_finishes_its_epoch(solo, tmp_path, wrap, steps):
    first, second = Model(), Model()
    trainer = make_trainer(max_steps=steps)
    trainer.fit(first, wrap(solo.reader()))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    make_trainer(max_epochs=3).fit(second, wrap(solo.reader()), ckpt_path=tmp_path / "last.ckpt")
    assert first.seen + second.seen == solo.expected(epochs=3)


@pytest.mark.parametrize("failing", [0, 1, 2, 3, 5])
def test_a_step_that_failed_is_taken_again(solo, tmp_path, failing):
    class Failing(Model):
        def training_step(self, batch, number):
            if self.global_step == failing:
                raise MemoryError
            return super().training_step(batch, number)

    def fit(model, hook, resume=None):
        trainer = make_trainer(max_epochs=3, callbacks=[SaveAt(hook, tmp_path)])
        trainer.fit(model, shardtool.Loader(solo.reader()), ckpt_path=resume and tmp_path / resume)
        return model.seen

    with pytest.raises(MemoryError):
        fit(Failing(), "on_exception")
    assert fit(Model(), "on_train_batch_end", f"{failing}.ckpt") == solo.expected(epochs=3)[failing:]
    assert fit(Model(), "on_train_batch_end", f"{failing + 2}.ckpt") == solo.expected(epochs=3)[failing + 2 :]


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4)])
def test_a_resume_with_another_batch_size_carries_on_at_the_same_sample(tmp_path, before, after):
    job, model = Job.create(tmp_path, world_size=1, samples=16), Model()
    saving = SaveAt("on_train_batch_end", tmp_path)
    make_trainer(max_epochs=1, callbacks=[saving]).fit(Model(), shardtool.Loader(job.reader(before)))
    loaders = shardtool.Loader(job.reader(after)), shardtool.Loader(job.reader())
    make_trainer(max_epochs=2).fit(model, *loaders, ckpt_path=tmp_path / f"{12 // before}.ckpt")
    assert flat(model.seen) == flat(job.expected())[12:]
    assert len(model.validations) == 2


@pytest.mark.parametrize("wrap", [shardtool.Loader, lambda reader: reader], ids=["Loader", "Reader"])
def test_epochs_that_are_cut_short_are_still_reshuffled(solo, wrap):
    model = Model()
    make_trainer(max_epochs=2, limit_train_batches=1).fit(model, wrap(solo.reader()))
    assert model.seen == solo.expected()[::3]


@pytest.mark.parametrize("wrap", [shardtool.Loader, lambda reader: reader], ids=["Loader", "Reader"])
def test_prediction_sees_every_batch(solo, wrap):
    class Predictor(Model):
        def predict_step(self, batch):
            return ids_in(batch).tolist()

    predicted = make_trainer().predict(Predictor(), wrap(solo.reader(remainder="keep")))
    assert predicted == solo.expected(epochs=1, remainder="keep")


def test_the_checkpoints_of_other_loaders_are_left_alone(tmp_path):
    trainer = make_trainer(max_steps=2)
    trainer.fit(Model(), torch.utils.data.DataLoader([{"id": number} for number in range(5)]))
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    (callback,) = (each for each in trainer.callbacks if type(each).__name__ == "ExactResume")
    checkpoint = torch.load(tmp_path / "last.ckpt")
    callback.on_load_checkpoint(trainer, None, checkpoint)
    assert checkpoint["loops"] == torch.load(tmp_path / "last.ckpt")["loops"]


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_both_packages_get_a_callback_that_survives_spawning(package):
    library = pytest.importorskip(package)
    callbacks = pickle.loads(pickle.dumps(library.Trainer(logger=False).callbacks))
    (callback,) = (each for each in callbacks if type(each).__name__ == "ExactResume")
    assert isinstance(callback, library.Callback)


LATE_IMPORT = """
import pathlib, sys, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []
    def training_step(self, batch):
        self.seen.append(batch["id"].tolist())
        return self.weight.sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

options = {"accelerator": "cpu", "logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
other, first, second = (lightning.Trainer(max_steps=steps, **options) for steps in (1, 2, 6))
other.fit(Model(), torch.utils.data.DataLoader([{"id": 0}]))
assert "shardtool.reader" not in sys.modules

import shardtool
model, folder = Model(), pathlib.Path(sys.argv[1])
for trainer, checkpoint in (first, None), (second, "last.ckpt"):
    reader = shardtool.Reader(folder / "even/manifest.json", local=folder / "local", batch_size=4)
    trainer.fit(model, shardtool.Loader(reader), ckpt_path=checkpoint)
    trainer.save_checkpoint("last.ckpt")
print(model.seen)
"""


@pytest.mark.slow
def test_a_trainer_made_before_the_import_resumes_exactly_and_others_load_no_reader(solo, tmp_path):
    output = run_all([([sys.executable, "-c", LATE_IMPORT, solo.folder], None)], tmp_path)
    assert str(solo.expected()) in output.splitlines()


def test_an_old_release_is_refused_only_where_it_would_train_on_a_reader(solo, monkeypatch):
    monkeypatch.setattr(lightning, "__version__", "2.1.4")
    make_trainer(max_steps=1).fit(Model(), torch.utils.data.DataLoader([{"id": 0}]))
    with pytest.raises(shardtool.Error, match=r"needs lightning 2\.4 or later, but 2\.1\.4 is"):
        make_trainer(max_steps=1).fit(Model(), shardtool.Loader(solo.reader()))


def test_a_loader_from_a_hook_trains_and_predicts(solo):
    """Lightning records how such a loader was made, and makes it again in order to predict."""

    class Hooked(Model):
        def train_dataloader(self):
            return shardtool.Loader(solo.reader(batch_format="numpy"), num_workers=1)

        predict_dataloader = train_dataloader

        def predict_step(self, batch):
            return batch["id"].tolist()

    model = Hooked()
    make_trainer(max_epochs=2).fit(model)
    assert model.seen == solo.expected()
    assert make_trainer().predict(model) == solo.expected(epochs=1)


def test_overfitting_takes_a_loader(solo):
    model = Model()
    make_trainer(max_epochs=1, overfit_batches=2, limit_val_batches=0).fit(model, shardtool.Loader(solo.reader()))
    assert model.seen == solo.expected()[:2]


def test_one_loader_serves_a_run_and_its_resume(solo, tmp_path):
    loader, model, trainer = shardtool.Loader(solo.reader()), Model(), make_trainer(max_epochs=1, limit_train_batches=2)
    trainer.fit(Model(), loader)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    make_trainer(max_epochs=2).fit(model, loader, ckpt_path=tmp_path / "last.ckpt")
    assert model.seen == solo.expected()[3:]


def test_a_strategy_whose_processes_share_a_data_rank_needs_a_reader_that_knows(reports):
    for report in reports:
        assert "2 processes but 1 data ranks" in report["peers, untold"]
    assert reports[0]["peers"] == reports[1]["peers"] != []


class TestFabric:
    @pytest.fixture
    def set_up(self, solo):
        fabric = lightning.Fabric(accelerator="cpu")
        return lambda: fabric.setup_dataloaders(shardtool.Loader(solo.reader()))

    def test_each_pass_is_another_epoch_even_if_it_is_cut_short(self, solo, set_up):
        loader = set_up()
        assert [ids_in(next(iter(loader))).tolist() for _ in range(3)] == solo.expected(epochs=3)[::3]

    def test_its_count_of_passes_does_not_undo_a_seek(self, solo, set_up):
        loader = set_up()
        for _ in range(2):
            loader.seek(1, 2)
            assert [ids_in(batch).tolist() for _ in range(2) for batch in loader] == solo.expected(epochs=3)[5:]

    @pytest.mark.parametrize("sets_epoch", [False, True])
    @pytest.mark.parametrize("is_new", [False, True])
    @pytest.mark.parametrize("done", range(1, 8))
    def test_its_count_of_passes_does_not_undo_a_resume(self, solo, set_up, done, is_new, sets_epoch):
        def steps(loader):
            for epoch in itertools.count(loader.reader.epoch):
                if sets_epoch:
                    loader.set_epoch(epoch)
                yield from (ids_in(batch).tolist() for batch in loader)

        first = set_up()
        before = list(itertools.islice(steps(first), done))
        second = set_up() if is_new else first
        second.load_state_dict(first.state_dict())
        assert before + list(itertools.islice(steps(second), 12 - done)) == solo.expected(epochs=4)


def test_each_datasets_tokens_are_logged(tmp_path):
    for name, length in ("web", 2), ("math", 4):
        shardtool.reshard([{"id": n, "input_ids": [1] * length} for n in range(24)], tmp_path / name, world_size=1)
    path = tmp_path / "run.json"
    shardtool.plan(tmp_path / "web", tmp_path / "math", output=path, nodes=1, tokens=64, weights=[1, 1])
    shardtool.stage(path, to=tmp_path / "local")
    reader = shardtool.Reader(path, local=tmp_path / "local", batch_size=4, transform=lambda each: {"id": each["id"]})
    trainer = make_trainer(max_epochs=1, log_every_n_steps=2)
    trainer.logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer.fit(Model(), shardtool.Loader(reader, num_workers=1))
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        last = list(csv.DictReader(file))[-1]
    names = "tokens/web", "tokens/math", "samples/web", "samples/math"
    assert [float(last[f"shardtool/{name}"]) for name in names] == [32, 32, 16, 8]


def test_the_share_of_waiting_is_logged(solo, tmp_path):
    trainer = make_trainer(max_epochs=2, log_every_n_steps=2)
    trainer.logger = lightning.pytorch.loggers.CSVLogger(tmp_path)
    trainer.fit(Model(), shardtool.Loader(solo.reader()))
    with open(f"{trainer.logger.log_dir}/metrics.csv") as file:
        assert [0 < float(row["shardtool/waiting"]) <= 1 for row in csv.DictReader(file)] == [True] * 3
