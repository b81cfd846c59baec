"""A framework that an adapter would fail on is refused when the adapter is imported."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

import shardtool
from shardtool.adapters.frameworks import FLOORS


def import_again(adapter):
    """Runs the adapter's module without replacing the one that other tests use."""
    spec = importlib.util.find_spec(f"shardtool.adapters.{adapter}")
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("adapter", "name", "old"),
    [
        ("torch", "torch", "2.1.2+cpu"),
        ("transformers", "transformers", "4.57.6"),
        ("transformers", "transformers", "5.9.0"),
        ("transformers", "accelerate", "0.34.2"),
        ("trl", "trl", "0.29.1"),
        ("datasets", "datasets", "4.4.2"),
    ],
)
def test_an_old_release_is_refused_with_the_version_needed(monkeypatch, adapter, name, old):
    importlib.import_module(f"shardtool.adapters.{adapter}")
    monkeypatch.setattr(sys.modules[name], "__version__", old)
    with pytest.raises(shardtool.Error, match=re.escape(f"needs {name} {FLOORS[name]} or later, but {old} is")):
        import_again(adapter)


@pytest.mark.frameworks
def test_trainer_is_refused_without_any_one_of_the_methods_that_it_overrides(monkeypatch):
    from shardtool.adapters.transformers import Trainer

    (stock,) = Trainer.__bases__
    overridden = [name for name in vars(Trainer) if name in vars(stock) and not name.startswith("__")]
    assert "_init_training_state" in overridden
    for name in overridden:
        with monkeypatch.context() as patch, pytest.raises(shardtool.Error, match=f"has no Trainer.{name}, .* 5.25"):
            patch.delattr(stock, name)
            import_again("transformers")


@pytest.mark.frameworks
def test_datasets_is_refused_without_the_method_that_starts_a_pass(monkeypatch):
    monkeypatch.delattr("datasets.iterable_dataset._BaseExamplesIterable._init_state_dict")
    with pytest.raises(shardtool.Error, match=r"has no iterable_dataset\._BaseExamplesIterable\._init_state_dict"):
        import_again("datasets")


def test_the_extras_name_the_same_floors():
    lines = (Path(__file__).parents[2] / "pyproject.toml").read_text().splitlines()
    of_adapters = "".join(line for line in lines if line.partition(" = ")[0] in FLOORS)
    extras = dict(re.findall(r'"(\w+)>=([\d.]+)"', of_adapters))
    assert {name: extras[name.removeprefix("pytorch_")] for name in FLOORS} == FLOORS
