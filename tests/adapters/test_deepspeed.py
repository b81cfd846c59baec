import importlib.util

import pytest

import shardtool
from tests.adapters.fork_server import run_forked
from tests.adapters.job import BATCH_SIZE, rank_environments

pytestmark = [
    pytest.mark.frameworks,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is not installed"),
]


@pytest.mark.slow
def test_accelerate_finds_the_batch_size_and_trains(solo):
    """On CPUs, accelerate runs DeepSpeed in one process only."""
    run_forked([(solo.command("deepspeed_auto"), rank_environments(1)[0] | {"DS_ACCELERATOR": "cpu"})])
    assert solo.reports(1) == [{"seen": solo.expected(epochs=1), "global batch": BATCH_SIZE}]


def test_lightnings_strategy_finds_the_batch_size(solo):
    """The strategy trains only on GPUs, so this goes as far as its configuration."""
    from lightning.pytorch.strategies import DeepSpeedStrategy

    from tests.adapters.programs.lightning_fit import Model, make_trainer

    model, trainer = Model(), make_trainer()
    trainer._data_connector.attach_data(model, shardtool.Loader(solo.reader()))
    strategy = DeepSpeedStrategy()
    strategy.connect(model)
    strategy._format_batch_size_and_grad_accum_config()
    assert strategy.config["train_micro_batch_size_per_gpu"] == BATCH_SIZE
