import json

import pytest

import shardtool
from tests.adapters.fork_server import HUGGING_FACE
from tests.adapters.job import BATCH_SIZE, SAMPLES, STARTS, Job
from tests.support.data import flat, make_source, write_table

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytest.importorskip("datasets")
pytestmark = pytest.mark.frameworks

from shardtool.adapters.transformers import Trainer  # noqa: E402
from tests.adapters.programs.hugging_face import (  # noqa: E402
    Model,
    labelled,
    make_trainer,
    record_first_tokens,
    two_tokens,
)


@pytest.fixture(scope="module")
def reports(job):
    return job.launch("hugging_face", imports=HUGGING_FACE)


@pytest.mark.parametrize("framework", ["trainer", "accelerate"])
@pytest.mark.parametrize("run", STARTS)
def test_the_model_sees_the_readers_batches(job, reports, framework, run):
    assert [report[framework][run] for report in reports] == [job.expected(rank)[STARTS[run] :] for rank in range(2)]


def test_gradient_accumulation_keeps_the_batches(job, reports):
    for rank, report in enumerate(reports):
        assert report["trainer"]["accumulating"] == job.expected(rank)
        assert report["trainer"]["accumulating, resumed"] == job.expected(rank)[4:]


def test_columns_carry_on_from_a_checkpoint_of_samples(job, reports):
    assert [report["trainer"]["columns"] for report in reports] == [job.expected(rank)[2:] for rank in range(2)]


def test_a_stock_collator_takes_columns_of_ragged_tokens(tmp_path):
    tokens = [list(range(1, 3 + number % 4)) for number in range(8)]
    source = write_table(tmp_path / "raw.parquet", {"input_ids": tokens, "labels": tokens, "note": ["a"] * 8})
    shardtool.stage(shardtool.reshard(source, tmp_path / "even", world_size=1).manifest, to=tmp_path / "local")
    batches = []
    for batch_format in "samples", "numpy":
        reader = Job(tmp_path).reader(batch_format=batch_format, with_index=True)
        trainer = make_trainer(
            tmp_path, reader, collator=transformers.DataCollatorWithFlattening(), remove_unused_columns=False
        )
        batches.append(
            [{name: each.tolist() for name, each in batch.items()} for batch in trainer.get_train_dataloader()]
        )
    assert batches[0] == batches[1] and len(batches[0]) == 2


def test_a_checkpoint_holds_the_readers_state(job, reports):
    reader = job.reader(local_rank=0)
    reader.load_state_dict(reports[0]["trainer"]["state"])
    assert next(iter(reader)) == reader.batch(0, 2)


@pytest.mark.parametrize("case", ["even", "pad", "mask", "drop", "keep", "peers", "skipping", "columns"])
def test_each_sample_is_evaluated_once(reports, case):
    ids = list(range(1, SAMPLES, 2) if case == "skipping" else range(SAMPLES))
    for report in reports:
        metrics = report["trainer"]["evaluated"][case]
        assert metrics["eval_labels"] == metrics["eval_logits"] == sorted(metrics["predicted"]) == ids
        assert metrics["rows"] == metrics["predicted"], "the model predicts each sample's row in the source"
        assert metrics["eval_loss"] == pytest.approx(sum(number**2 for number in ids) / len(ids))


def test_training_that_could_hang_is_refused(reports):
    assert 'remainder="keep"' in reports[0]["trainer"]["keep"]


def test_a_second_split_is_refused(reports):
    for report in reports:
        for message in [*report["trainer"]["stock"], report["accelerate"]["wrapped"]]:
            assert "already split by rank" in message
    assert "already split by rank" in reports[0]["accelerate"]["dispatched"]


def test_accelerate_cannot_rebuild_a_loader(reports):
    assert "use its load_state_dict" in reports[0]["accelerate"]["skipped"]


def test_a_pipeline_that_accelerate_has_not_prepared_is_read(job, reports):
    for rank, report in enumerate(reports):
        assert report["accelerate"]["unprepared"] == flat(job.expected(rank, epochs=1))


@pytest.mark.parametrize("dimension", ["tp", "cp", "sp"])
def test_the_peers_of_trainers_layout_get_the_same_batches(job, reports, dimension):
    for report in (each["layouts"][dimension] for each in reports):
        assert report["seen"] == job.expected(ranks_per_node=1)
        assert report["labels"] == list(range(SAMPLES))
        assert "layout has 1 data rank, but the Reader was told of 2" in report["told"]


def test_both_halves_of_a_tensor_parallel_model_get_the_same_batches(job, reports):
    assert [report["tensor parallel"] for report in reports] == [job.expected(epochs=1, ranks_per_node=1)] * 2


@pytest.mark.slow
def test_a_subclass_of_trainer_takes_readers_through_the_mixin(solo, tmp_path):
    class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer): ...

    def train(resume=None, **arguments):
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(vocab_size=16, decoder_start_token_id=0, **sizes)
        model, reader = transformers.T5ForConditionalGeneration(config), solo.reader(transform=two_tokens)
        seen = record_first_tokens(model)
        args = transformers.Seq2SeqTrainingArguments(
            tmp_path, per_device_train_batch_size=BATCH_SIZE, predict_with_generate=True, use_cpu=True, **arguments
        )
        trainer = Seq2SeqTrainer(model=model, args=args, train_dataset=reader)
        trainer.train(resume)
        return seen, trainer.predict(reader)

    (first, _), (rest, predicted) = train(max_steps=2), train(True, max_steps=6)
    assert first + rest == solo.expected()
    assert sorted(predicted.label_ids[:, 0]) == list(range(11))
    assert predicted.predictions.ndim == 2 and len(predicted.predictions) == 11  # generated tokens, and not logits


def test_accelerate_passes_a_reader_through(job, reports):
    assert [report["accelerate"]["reader"] for report in reports] == [job.expected(rank, 1) for rank in range(2)]


def test_a_real_model_trains_and_evaluates_with_default_arguments(solo, tmp_path):
    def tokens(sample):
        return {**sample, "input_ids": [sample["id"], 1, 2], "labels": [sample["id"], 1, 2]}

    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    reader = solo.reader(transform=tokens)
    args = transformers.TrainingArguments(tmp_path, per_device_train_batch_size=BATCH_SIZE)
    trainer = Trainer(model=model, args=args, train_dataset=reader, eval_dataset=reader)
    assert trainer.train().global_step == 9
    stock = transformers.Trainer(model=model, args=args, eval_dataset=[tokens({"id": number}) for number in range(11)])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


@pytest.mark.parametrize("remove", [True, False])
def test_the_model_gets_no_bookkeeping(tmp_path, remove):
    tars = Job.create(tmp_path, world_size=1, samples=11, format="tar")

    def transform(sample):
        return {"__key__": 7, "ids": int(sample["id"]), "labels": 0, "extra": 1}

    reader = tars.reader(transform=transform, remainder="mask")
    trainer = make_trainer(tmp_path / "out", reader, reader, remove_unused_columns=remove)
    trainer.train()
    trainer.evaluate()
    assert trainer.model.keywords == (set() if remove else {"extra"})


def test_the_collator_runs_in_workers_and_may_ask_for_any_column(solo, tmp_path):
    def collate(samples):
        assert torch.utils.data.get_worker_info().num_workers == 2
        return {name: torch.tensor([sample["id"] for sample in samples]) for name in ("ids", "labels")}

    options = {"dataloader_num_workers": 2, "dataloader_persistent_workers": True, "dataloader_prefetch_factor": 1}
    readers = {"long": solo.reader(), "short": solo.reader(remainder="drop")}
    trainer = make_trainer(tmp_path, solo.reader(), readers, collator=collate, **options)
    trainer.train()
    assert trainer.model.seen == solo.expected()
    for metrics in trainer.evaluate(), trainer.evaluate():
        assert metrics["eval_long_loss"] == metrics["eval_short_loss"] == pytest.approx(35)


def test_drop_last_drops_the_incomplete_step(solo, tmp_path):
    trainer = make_trainer(tmp_path, solo.reader(transform=labelled), dataloader_drop_last=True)
    trainer.train()
    assert trainer.model.seen == solo.expected(remainder="drop")


def test_metrics_by_batch_hear_of_the_last_one(solo, tmp_path):
    seen = []

    def metrics(prediction, compute_result):
        seen.extend(prediction.label_ids.tolist())
        return {"ids": sorted(seen)} if compute_result else None

    trainer = make_trainer(tmp_path, evaluate=solo.reader(transform=labelled), metrics=metrics, batch_eval_metrics=True)
    assert trainer.evaluate()["eval_ids"] == list(range(11))


@pytest.mark.parametrize(("before", "after"), [(4, 2), (2, 4)])
def test_a_resume_with_another_batch_size_carries_on_at_the_same_sample(tmp_path, before, after):
    job = Job.create(tmp_path, world_size=1, samples=16)

    def train(batch_size, resume=None, **arguments):
        reader = job.reader(batch_size, transform=labelled)
        trainer = make_trainer(tmp_path / "out", reader, per_device_train_batch_size=batch_size, **arguments)
        trainer.train(resume)
        return flat(trainer.model.seen)

    first = train(before, max_steps=12 // before)
    assert first + train(after, True, max_steps=12 // before + 20 // after) == flat(job.expected())


def test_a_checkpoint_carries_on_under_new_weights_and_added_data(tmp_path):
    first, second = (make_source(tmp_path / str(n), [24], first=n) for n in (0, 100))
    manifest = shardtool.plan(first, output=tmp_path / "mix.json", nodes=1).manifest

    def train(steps, resume=None):
        shardtool.stage(manifest, to=tmp_path / "local")
        reader = shardtool.Reader(manifest, local=tmp_path / "local", batch_size=BATCH_SIZE, transform=labelled)
        trainer = make_trainer(tmp_path / "out", reader, max_steps=steps)
        trainer.train(resume)
        return flat(trainer.model.seen)

    seen = train(3)
    shardtool.plan(previous=manifest, output=manifest, add=second, weights=[1, 2], resume=tmp_path / "out/checkpoint-3")
    assert sorted(seen + train(12, resume=True)) == [*range(24), *range(100, 124)]


def test_each_datasets_samples_are_logged(tmp_path):
    sources = [make_source(tmp_path / name, [24]) for name in ("web", "math")]
    shardtool.plan(*sources, output=tmp_path / "run.json", nodes=1, samples=4 * BATCH_SIZE, weights="web=3,math=1")
    shardtool.stage(tmp_path / "run.json", to=tmp_path / "local")
    reader = shardtool.Reader(
        tmp_path / "run.json", local=tmp_path / "local", batch_size=BATCH_SIZE, transform=labelled
    )
    trainer = make_trainer(tmp_path / "out", reader, num_train_epochs=1)
    trainer.train()
    logs = trainer.state.log_history[-1]
    assert (logs["step"], logs["shardtool/samples/web"], logs["shardtool/samples/math"]) == (
        4,
        3 * BATCH_SIZE,
        BATCH_SIZE,
    )


def test_the_share_of_waiting_is_logged(solo, tmp_path):
    trainer = make_trainer(tmp_path, solo.reader(transform=labelled), max_steps=4, logging_steps=2)
    trainer.train()
    assert [0 < logs["shardtool/waiting"] <= 1 for logs in trainer.state.log_history] == [True] * 3


def test_other_datasets_are_left_to_the_stock_trainer(tmp_path):
    samples = [labelled({"id": number}) for number in range(11)]
    trainer = make_trainer(tmp_path, samples, samples)
    trainer.train()
    assert sorted(flat(trainer.model.seen)) == sorted([*range(11), *range(11)])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(35)
    assert not list(tmp_path.glob("*/shardtool_state.json"))


def test_arguments_that_disagree_with_the_reader_are_refused(solo, tmp_path):
    reader = solo.reader(transform=labelled)
    with pytest.raises(shardtool.Error, match=r"per_device_train_batch_size gives .* 8 .* batch_size is 4"):
        Trainer(model=Model(), args=transformers.TrainingArguments(tmp_path), train_dataset=reader).train()
    with pytest.raises(shardtool.Error, match=r"per_device_eval_batch_size gives .* 5 .* batch_size is 4"):
        make_trainer(tmp_path, evaluate=reader, per_device_eval_batch_size=5).evaluate()
    with pytest.raises(shardtool.Error, match="the Reader decides the order"):
        make_trainer(tmp_path, reader, train_sampling_strategy="group_by_length").train()


def test_sequence_parallelism_is_not_resumed_in_mid_epoch(solo, tmp_path):
    def trainer(**arguments):
        return make_trainer(tmp_path, solo.reader(transform=labelled), **arguments)

    trainer(max_steps=1).train()
    resumed = trainer()
    resumed._follow_layout = lambda reader: None  # One process has no peers.
    resumed.get_sp_size = lambda: 2
    with pytest.raises(shardtool.Error, match=r"cannot be resumed in mid-epoch.*ignore_data_skip=True"):
        resumed.train(True)


def test_a_checkpoint_without_a_usable_state_is_refused(solo, tmp_path):
    def trainer(**arguments):
        return make_trainer(tmp_path, solo.reader(transform=labelled), **arguments)

    trainer(max_steps=1).train()
    state = tmp_path / "checkpoint-1" / "shardtool_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"data": "other"}))
    with pytest.raises(shardtool.Error, match="saved with other data"):
        trainer().train(True)
    state.write_text("{")
    with pytest.raises(shardtool.Error, match=r"shardtool_state\.json is damaged"):
        trainer().train(True)
    state.unlink()
    with pytest.raises(shardtool.Error, match=r"shardtool_state\.json is missing.*ignore_data_skip=True"):
        trainer().train(True)
    restarted = trainer(ignore_data_skip=True)
    restarted.train(True)
    assert restarted.model.seen == solo.expected()[:5]
