"""The frameworks take batches that vary in size, as buckets and exclusions make them."""

import shlex
import types

import numpy as np
import pytest

import shardtool
from tests.adapters.fork_server import HUGGING_FACE
from tests.support.command_line import invoke
from tests.support.data import flat, ids_of
from tests.support.tokenizers import bytewise

torch, transformers, datasets, trl = map(pytest.importorskip, ("torch", "transformers", "datasets", "trl"))
pytestmark = pytest.mark.frameworks

from shardtool.adapters.transformers import Trainer  # noqa: E402
from tests.adapters.language import DOCUMENTS, arguments, loss_alone, staged, tiny  # noqa: E402
from tests.adapters.programs.fine_tuning import trl_trainer, weights  # noqa: E402
from tests.adapters.programs.hugging_face import labelled, make_trainer  # noqa: E402
from tests.adapters.programs.varying import descended, evaluated, gathered, preference_of, trained  # noqa: E402
from tests.adapters.varying import (  # noqa: E402
    CASES,
    DESCENT,
    SAMPLES,
    batches_of,
    changed_reader,
    kept_in,
    length_of,
    planned,
    reader_of,
    tokens_of,
)

RATE = DESCENT["learning_rate"]
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return planned(tmp_path_factory.mktemp("pair"), 2)


@pytest.fixture(scope="module")
def single(pair):
    return planned(pair.folder / "solo", 1)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return bytewise(tmp_path_factory.mktemp("tokenizer"), "marked")


def first_of_one(single, **options):
    return reader_of(single, "sized", batch_size=1, **options)


@pytest.fixture(scope="module")
def changed(pair, single):
    """After one sample on one rank, the run goes to two. Returns the batches that each has left in two epochs."""
    reader = first_of_one(single)
    next(iter(reader))
    state, output = reader.state_dict(), pair.folder / "changed.json"
    shardtool.plan(previous=single.folder / "lengths.json", output=output, world_size=2, bucket_by="id%5", resume=state)
    shardtool.stage(output, to=pair.local)
    ranks = []
    for rank in range(2):
        reader = changed_reader(pair, rank=rank, world_size=2)
        reader.load_state_dict(state)
        rest, whole = ids_of(reader), ids_of(reader)
        assert len(rest) > len(whole) == len(reader)  # The frameworks stop at that length unless they are told.
        ranks.append(rest + whole)
    return ranks


@pytest.fixture(scope="module")
def reports(pair, single, changed):
    reader = first_of_one(single, transform=labelled)
    make_trainer(pair.folder / "before", reader, per_device_train_batch_size=1, max_steps=1).train()
    return pair.launch("varying", imports=HUGGING_FACE)


@pytest.fixture(
    params=[
        (1, "budget"),
        pytest.param((1, "excluded"), marks=slow),
        *(pytest.param((2, case), marks=slow) for case in CASES),
    ],
    ids=str,
)
def run(request):
    """The job, the case, and a function that gives each rank's results of one of the program's functions."""
    ranks, case = request.param
    job = request.getfixturevalue("single" if ranks == 1 else "pair")
    if ranks == 1:
        return job, case, lambda function, *more: [function(job, case, *more)]
    reports = request.getfixturevalue("reports")
    return job, case, lambda function, *_: [report[case][function.__name__] for report in reports]


def first_step(job, case):
    return flat(batch for own in batches_of(job, case) for batch in own[:2])


def test_trainer_reads_every_batch_and_resumes_exactly(run):
    job, case, results_of = run
    for results, batches in zip(results_of(trained), batches_of(job, case), strict=True):
        assert len(set(map(len, batches))) > 1
        assert results["unbroken"]["seen"] == batches
        assert results["resumed"]["seen"] == batches[4:]
        # The run's time is rounded.
        assert results["unbroken"]["samples"] == pytest.approx(2 * len(kept_in(case)), abs=0.1)
        assert results["cut short"]["samples"] == pytest.approx(len(first_step(job, case)), abs=0.1)


def test_trainer_evaluates_and_predicts_each_sample_once(run):
    job, case, results_of = run
    ids, steps = kept_in(case), len(batches_of(job, case, epochs=1)[0])
    for results in results_of(evaluated):
        assert results["loss"] == pytest.approx(np.mean(np.square(ids)))
        assert results["labels"] == sorted(results["predicted"]) == ids
        assert results["rows"] == results["predicted"]
        assert results["steps"] == pytest.approx([steps] * 2, abs=0.1)


def test_accelerate_gathers_each_sample(run):
    _, case, results_of = run
    for ids in results_of(gathered):
        assert (sorted(set(ids)) if "remainder" in CASES[case] else sorted(ids)) == kept_in(case)


def descent_by_hand(ids):
    """The mean loss over all tokens, with the model run on each sample by itself, and the weights after its step."""
    model, losses = tiny(), []
    for number in ids:
        tokens = torch.tensor(tokens_of({"id": number})["input_ids"])
        logits = model(input_ids=tokens[None], use_cache=False).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], tokens[1:], reduction="none"))
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), torch.cat([(each - RATE * each.grad).flatten() for each in model.parameters()]).tolist()


def dpo_in_one_batch(ids, all_ids, tokenizer, folder):
    train, evaluate = (
        datasets.Dataset.from_list([preference_of({"id": each, "length": length_of(each)}) for each in some])
        for some in (ids, all_ids)
    )
    options = DESCENT | {"batch_size": len(ids), "gradient_accumulation_steps": 1}
    trainer = trl_trainer(trl, "DPO", folder, train, evaluate, tokenizer, **options)
    return trainer.evaluate()["eval_loss"], trainer.train().training_loss, weights(trainer)


@slow
def test_losses_and_gradients_are_true_means_over_ranks_and_batches(run, tokenizer, tmp_path):
    job, case, results_of = run
    ids, all_ids = first_step(job, case), kept_in(case)
    by_tokens = loss_alone(tiny(), [tokens_of({"id": each}) for each in all_ids]), *descent_by_hand(ids)
    loss, steps_loss, weight = np.mean(np.square(all_ids)), np.mean(np.square(ids)), 2 * RATE * np.mean(ids)
    batches = 2 * len(batches_of(job, case))  # The stock Trainer adds up the means of a model that ignores the count.
    expected = {
        "tokens": by_tokens,
        "SFT": by_tokens,
        "samples": (loss, steps_loss, [weight]),
        "used count": (loss, steps_loss, [weight]),
        "ignored count": (loss, batches * steps_loss, [batches * weight]),
        "DPO": dpo_in_one_batch(ids, all_ids, tokenizer, tmp_path),
    }
    for results in results_of(descended, tokenizer):
        for name, (loss, steps_loss, new_weights) in expected.items():
            assert [results[name]["loss"], results[name]["step's loss"]] == pytest.approx([loss, steps_loss], rel=1e-5)
            assert results[name]["weights"] == pytest.approx(new_weights, rel=1e-6, abs=1e-6)


@slow
def test_a_stream_is_refused_only_where_its_batching_could_hang(pair, reports):
    sized, excluded = (len(batches_of(pair, case, epochs=1)[0]) for case in ("sized", "excluded"))
    for streams in (report["streamed"] for report in reports):
        assert all("training would hang. Use shardtool.Loader" in str(message) for message in streams["unsafe"])
        assert streams["safe"] == [11, 11, sized, sized, excluded]


@slow
def test_ranks_must_agree_on_the_budget_and_the_buckets(reports):
    for report in reports:
        assert "disagree on the batch budget: rank 0 has 60.0 and rank 1 has 61.0" in report["budgets"]
        assert "disagree on the manifest" in report["buckets"]


@slow
def test_peers_get_the_batches_of_their_data_rank(single, reports):
    assert [report["peers"] for report in reports] == batches_of(single, "budget", epochs=1) * 2


@slow
def test_trainer_masks_where_a_budget_leaves_a_rank_without_a_sample(reports):
    assert sorted(set(flat(report["singly"] for report in reports))) == list(range(SAMPLES))
    assert [len(report["singly"]) for report in reports] == [33, 33]


@slow
def test_trainer_finishes_an_epoch_that_a_change_of_plan_has_made_longer(reports, changed):
    for report, batches in zip(reports, changed, strict=True):
        unbroken, resumed = report["changed"]
        assert unbroken["seen"] == batches
        assert resumed == {"seen": batches[1:], "steps": unbroken["steps"]}  # The first step had one batch left.


@pytest.fixture(scope="module")
def lightnings(pair, single, changed):
    pytest.importorskip("lightning")
    from tests.adapters.programs import lightning_fit

    saving = lightning_fit.SaveAt("on_train_batch_end", pair.folder / "before")
    lightning_fit.make_trainer(max_steps=1, callbacks=[saving]).fit(lightning_fit.Model(), first_of_one(single))
    return pair.launch("lightning_varying")


@slow
def test_so_does_lightning(lightnings, changed):
    assert [report["changed"] for report in lightnings] == [[batches, batches[1:], batches[2:]] for batches in changed]


@slow
def test_lightning_resumes_and_the_manuals_weights_give_true_means(pair, lightnings):
    for case in "budget", "sized", "excluded":
        results, ranks = [report[case] for report in lightnings], batches_of(pair, case)
        weight = 1 - 0.01 * sum(np.mean(flat(step)) for step in zip(*ranks, strict=True))
        assert sorted(flat(each["predicted"] for each in results)) == kept_in(case)
        for own, batches in zip(results, ranks, strict=True):
            assert own["unbroken"] == {"seen": batches, "weight": pytest.approx(weight, rel=1e-5)}
            assert own["resumed"] == {"seen": batches[3:], "weight": own["unbroken"]["weight"]}
            assert own["mean"] == pytest.approx(np.mean(kept_in(case)))


@pytest.mark.parametrize("strategy", ["group_by_length", pytest.param("batch_rebalance", marks=slow)])
def test_trainers_grouping_by_length_leads_to_a_plan_that_satisfies_it(tmp_path, strategy):
    job = staged(tmp_path, DOCUMENTS)

    def train():
        args = arguments(tmp_path / "out", train_sampling_strategy=strategy, max_steps=1)
        return Trainer(tiny(), args, train_dataset=job.reader()).train()

    with pytest.raises(shardtool.Error, match=r"plan --from .* --length 'len\(input_ids\)'$") as refused:
        train()
    invoke(*shlex.split(str(refused.value).partition(": shardtool ")[2]))
    shardtool.stage(job.manifest, to=job.local)
    assert train().global_step == 1 and job.reader().manifest.buckets


@slow
def test_a_classifier_of_transformers_weighs_its_samples_alike(single, tmp_path):
    def labelled_tokens(sample):
        return tokens_of(sample) | {"labels": sample["id"] % 2}

    def collate(samples):
        rows = torch.nn.utils.rnn.pad_sequence([torch.tensor(each["input_ids"]) for each in samples], batch_first=True)
        labels = torch.tensor([each["labels"] for each in samples])
        return {"input_ids": rows, "attention_mask": rows > 0, "labels": labels}

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.BertConfig(vocab_size=128, hidden_dropout_prob=0, attention_probs_dropout_prob=0, **sizes)
    model, by_hand = (torch.manual_seed(0) and transformers.BertForSequenceClassification(config) for _ in range(2))
    reader = reader_of(single, "budget", transform=labelled_tokens)
    Trainer(model, arguments(tmp_path, **DESCENT), collate, train_dataset=reader).train()
    assert len(reader.batch(0, 0)) != len(reader.batch(0, 1))
    by_hand(**collate(reader.batch(0, 0) + reader.batch(0, 1))).loss.backward()
    moved, gradient = (by_hand.classifier.bias - model.classifier.bias).detach(), by_hand.classifier.bias.grad
    torch.testing.assert_close(moved, 2 * RATE * gradient)  # The stock Trainer adds up the two batches' means.


@slow
@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_so_does_a_model_of_speech_with_either_reduction(single, tmp_path, reduction):
    def collate(samples):
        sounds = [torch.arange(64.0).mul(1 + each["id"]).sin() for each in samples]
        return {"input_values": torch.stack(sounds), "labels": torch.tensor([[1 + each["id"] % 3] for each in samples])}

    sizes = {"hidden_size": 8, "num_hidden_layers": 0, "num_conv_pos_embeddings": 2, "num_conv_pos_embedding_groups": 1}
    convolutions = {"conv_dim": [8], "conv_stride": [8], "conv_kernel": [8]}
    no_chance = {"hidden_dropout": 0, "final_dropout": 0, "apply_spec_augment": False}
    config = transformers.Wav2Vec2Config(
        vocab_size=4, ctc_loss_reduction=reduction, **sizes, **convolutions, **no_chance
    )
    model, by_hand = (torch.manual_seed(0) and transformers.Wav2Vec2ForCTC(config) for _ in range(2))
    reader = reader_of(single, "budget")
    Trainer(model, arguments(tmp_path, **DESCENT), collate, train_dataset=reader).train()
    by_hand(**collate(reader.batch(0, 0) + reader.batch(0, 1))).loss.backward()
    step = RATE * by_hand.lm_head.bias.grad * (2 if reduction == "mean" else 1)
    torch.testing.assert_close(by_hand.lm_head.bias - model.lm_head.bias, step, rtol=1e-4, atol=1e-5)


def test_buckets_leave_no_last_batch_to_drop(single, tmp_path):
    with pytest.raises(shardtool.Error, match="Leave dataloader_drop_last out"):
        make_trainer(tmp_path, reader_of(single, "budget"), dataloader_drop_last=True).train()


def test_deepspeeds_sequence_parallelism_is_refused(single, tmp_path):
    """It runs only on GPUs, so Trainer is merely told that it is on."""
    trainer, config = make_trainer(tmp_path, reader_of(single, "excluded")), {"sp_backend": "deepspeed", "sp_size": 2}
    trainer.accelerator = types.SimpleNamespace(parallelism_config=types.SimpleNamespace(cp_size=1, **config))
    trainer.is_deepspeed_enabled, trainer.get_tp_size = True, lambda: 1
    with pytest.raises(shardtool.Error, match="needs as many rows from each rank"):
        trainer.get_train_dataloader()


def test_a_loader_under_a_budget_has_the_sizes_that_frameworks_ask_for(single):
    loader = shardtool.Loader(reader_of(single, "budget"))
    assert len(loader.batch_sampler) == len(loader) and loader.batch_size == loader.batch_sampler.batch_size == 1


@pytest.mark.parametrize("batch_format", ["samples", "numpy"])
def test_a_document_that_is_excluded_from_its_pack_leaves_the_loss(packed, tmp_path, batch_format):
    gone, manifest = (4, 11, 12), tmp_path / "without.json"
    shardtool.plan(previous=packed.manifest, output=manifest, exclude=f"__row__ in {gone}")
    shardtool.stage(manifest, to=packed.local)
    reader = shardtool.Reader(manifest, local=packed.local, batch_size=64, batch_format=batch_format)
    (batch,) = shardtool.Loader(reader, collate_fn=shardtool.collate_packed)
    kept = [each for row, each in enumerate(DOCUMENTS) if row not in gone]
    assert (batch["labels"] != -100).sum() == sum(sum(each["loss_mask"]) for each in kept)
    assert tiny().eval()(**batch).loss.item() == pytest.approx(loss_alone(tiny(), kept), rel=1e-6)
