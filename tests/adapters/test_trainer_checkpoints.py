"""A resumed Trainer has lost no step, and ends where the data ends."""

import signal

import pytest

import shardtool
from tests.adapters.job import Job
from tests.support.data import flat

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("datasets")
pytestmark = pytest.mark.frameworks

from tests.adapters.language import documents, staged  # noqa: E402
from tests.adapters.programs.fine_tuning import with_sigterm  # noqa: E402
from tests.adapters.programs.hugging_face import labelled, make_trainer  # noqa: E402


@pytest.fixture(scope="module")
def tokenized(tmp_path_factory):
    return staged(tmp_path_factory.mktemp("tokenized"), documents(10))


@pytest.fixture(scope="module")
def sixteen(tmp_path_factory):
    return Job.create(tmp_path_factory.mktemp("sixteen"), world_size=1, samples=16)


@pytest.mark.parametrize(
    ("event", "options", "step"),
    [
        ("on_step_begin", {}, 1),
        ("on_pre_optimizer_step", {}, 2),
        ("on_step_begin", {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}, 1),
        ("on_substep_end", {"gradient_accumulation_steps": 3}, 2),  # the last step of its epoch
        ("on_step_end", {"gradient_accumulation_steps": 2, "dataloader_num_workers": 1}, 1),
    ],
)
@pytest.mark.slow
def test_a_checkpoint_on_sigterm_loses_no_step(tokenized, tmp_path, event, options, step):
    handler = signal.getsignal(signal.SIGTERM)
    assert with_sigterm(tokenized, tmp_path, event, **options) == ([f"checkpoint-{step}"], True)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_checkpoint_in_mid_step_does_not_count_that_steps_batches(sixteen, tmp_path):
    class Stopping(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch"}
    stopped, resumed = (make_trainer(tmp_path, sixteen.reader(transform=labelled), **options) for _ in range(2))
    stopped.add_callback(Stopping)
    stopped.train()
    resumed.train(True)
    assert resumed.model.seen == sixteen.expected()[2:]


@pytest.mark.parametrize(("before", "after"), [((2, 1), (4, 1)), ((4, 1), (2, 1)), ((2, 1), (2, 4)), ((2, 3), (1, 2))])
def test_with_another_global_batch_the_epochs_are_finished_and_so_is_the_schedule(sixteen, tmp_path, before, after):
    def train(batch_size, accumulation, resume=None):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": accumulation}
        trainer = make_trainer(tmp_path, sixteen.reader(batch_size, transform=labelled), **sizes)
        trainer.train(resume)
        return trainer

    train(*before)
    resumed, done = train(*after, str(tmp_path / "checkpoint-2")), 2 * before[0] * before[1]
    assert flat(resumed.model.seen) == flat(sixteen.expected())[done:]
    assert resumed.state.global_step == resumed.state.max_steps and resumed.lr_scheduler.get_last_lr()[0] == 0


def test_with_a_smaller_global_batch_max_steps_is_still_reached(sixteen, tmp_path):
    def trainer(batch_size, steps):
        reader = sixteen.reader(batch_size, transform=labelled)
        return make_trainer(tmp_path, reader, per_device_train_batch_size=batch_size, max_steps=steps)

    trainer(16, 2).train()
    resumed = trainer(4, 5)
    assert resumed.train(True).global_step == 5
    assert resumed.model.seen == sixteen.expected(epochs=3)[8:11]


def test_an_order_that_trainer_asks_for_is_the_readers_or_is_refused(sixteen, tmp_path):
    def seen(reader, **options):
        trainer = make_trainer(tmp_path / "out", reader, save_strategy="no", **options)
        trainer.train()
        return trainer.model.seen

    with pytest.raises(shardtool.Error, match=r"'sequential', but the Reader decides the order.*shuffle=False"):
        seen(sixteen.reader(transform=labelled), train_sampling_strategy="sequential")
    stored = sixteen.reader(transform=labelled, shuffle=False)
    assert seen(stored, train_sampling_strategy="sequential") == sixteen.expected(shuffle=False)

    with pytest.raises(shardtool.Error, match=r"data_seed is 7, .* `shardtool plan --seed 7`"):
        seen(sixteen.reader(transform=labelled), data_seed=7)
    manifest = shardtool.plan(sixteen.folder / "even", output=tmp_path / "seven.json", nodes=1, seed=7).manifest
    shardtool.stage(manifest, to=tmp_path / "local")
    reseeded = seen(shardtool.Reader(manifest, local=tmp_path / "local", batch_size=4, transform=labelled), data_seed=7)
    assert reseeded != sixteen.expected() and sorted(flat(reseeded)) == sorted(flat(sixteen.expected()))
