"""Annotations and origins reach the training loop, and origins never reach the model."""

import datetime

import pytest

import shardtool
from tests.support.annotations import add_annotation
from tests.support.data import flat, id_of, make_source
from tests.support.tokenizers import bytewise

torch = pytest.importorskip("torch")
pytest.importorskip("trl")
pytestmark = pytest.mark.frameworks

from shardtool.adapters import trl as adapter  # noqa: E402
from shardtool.adapters.datasets import as_iterable_dataset  # noqa: E402
from shardtool.adapters.transformers import Trainer  # noqa: E402
from shardtool.adapters.webdataset import as_pipeline  # noqa: E402
from tests.adapters.language import DOCUMENTS, arguments, loss_alone, staged, tiny  # noqa: E402
from tests.adapters.programs.fine_tuning import trl_trainer  # noqa: E402

KEPT = [
    {"serial": n, "year": n if n % 3 else None, "day": datetime.date(2020, 1, 1 + n)} for n in range(len(DOCUMENTS))
]


def notes(sample):
    number = id_of(sample)
    return {"score": number / 4, "caption": f"caption {number}" if number % 2 else None, "latent": [number, 1]}


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    made = shardtool.reshard(make_source(folder / "raw", [12], "tar"), folder / "even", world_size=1, shards=2, jobs=1)
    add_annotation(made.dataset, notes)
    plan = shardtool.plan(made.dataset, output=folder / "plan.json", nodes=1)
    shardtool.stage(plan.manifest, to=folder / "local")
    return lambda **options: shardtool.Reader(
        plan.manifest, local=folder / "local", batch_size=4, with_origin=True, **options
    )


@pytest.fixture(scope="module", params=[{}, {"pack": 32}], ids=["loose", "packed"])
def kept(request, tmp_path_factory):
    """The kept columns are only in the origins, since the map drops them."""
    rows = [{**document, **more} for document, more in zip(DOCUMENTS, KEPT, strict=True)]
    tokens = {"map": lambda row: {name: row[name] for name in DOCUMENTS[0]}, "keep": list(KEPT[0])}
    return staged(tmp_path_factory.mktemp("kept"), rows, **tokens, **request.param)


def test_decoding_and_the_sample_streams_leave_typed_values_as_they_are(tars):
    samples = flat(tars())
    decoded = [{**each, "id": id_of(each), "txt": each["txt"].decode()} for each in samples]
    assert all(each == {**each, **notes(each), "__row__": id_of(each)} for each in samples)
    assert flat(tars(transform=shardtool.decode())) == decoded
    assert list(as_pipeline(tars()).decode()) == decoded
    assert list(as_iterable_dataset(tars())) == samples


def test_workers_deliver_annotations_and_origins_as_tensors(tars):
    for batch in shardtool.Loader(tars(batch_format="numpy"), num_workers=1):
        assert torch.equal(batch["latent"][:, 0], batch["__row__"])
        assert batch["__file__"] == ["part-0.tar"] * 4


@pytest.mark.parametrize("batch_format", ["samples", "numpy"])
def test_the_default_collation_keeps_each_samples_origins_together(kept, batch_format):
    def only_origins(sample):
        return {name: sample[name] for name in ("__file__", "__row__", *KEPT[0])}

    def plain(value):
        return list(map(plain, value)) if isinstance(value, list) else getattr(value, "tolist", lambda: value)()

    expected = kept.reader(with_origin=True, transform=only_origins)
    loader = shardtool.Loader(kept.reader(with_origin=True, transform=only_origins, batch_format=batch_format))
    for batch, samples in zip(loader, expected, strict=True):
        assert {name: plain(batch[name]) for name in batch} == {
            name: [each[name] for each in samples] for name in samples[0]
        }


def test_trainers_keep_origins_from_the_model(kept, tmp_path):
    size, expected, model = kept.reader().total_samples, loss_alone(tiny(), DOCUMENTS), tiny()
    reader, given = kept.reader(size, with_origin=True), set()
    model.register_forward_pre_hook(lambda _, __, keywords: given.update(keywords), with_kwargs=True)
    options = {"batch_size": size, "per_device_eval_batch_size": size, "remove_unused_columns": False}
    trainer = Trainer(model, arguments(tmp_path, **options), None, reader, reader)
    assert (trainer.evaluate()["eval_loss"], trainer.train().training_loss) == pytest.approx((expected,) * 2, rel=1e-5)
    assert "input_ids" in given
    assert given.isdisjoint(["__file__", "__row__", *KEPT[0]])
    reader, tokenizer = kept.reader(size, with_origin=True), bytewise(tmp_path / "tokenizer", "marked")
    trainer = trl_trainer(adapter, "SFT", tmp_path, reader, reader, tokenizer, **options)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
