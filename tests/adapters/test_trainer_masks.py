"""Trainer trains on exactly the tokens that the samples' masks name, or refuses."""

import pytest

import shardtool
from tests.support.tokenizers import bytewise

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.frameworks

from shardtool.adapters.transformers import Trainer  # noqa: E402
from tests.adapters.language import DOCUMENTS, arguments, loss_alone, tiny  # noqa: E402


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    tokenizer = bytewise(tmp_path_factory.mktemp("tokenizer"))
    tokenizer.pad_token = "<|start|>"
    return tokenizer


@pytest.fixture
def trainer_for(tmp_path):
    def make(job, collator=None, model=None, kind=Trainer, tokenizer=None, read=None, **options):
        """All samples are in one step."""
        size = job.reader().total_samples
        reader, args = job.reader(size, **read or {}), arguments(tmp_path, batch_size=size, **options)
        args.per_device_eval_batch_size = size
        return kind(model or tiny(), args, collator, reader, reader, processing_class=tokenizer)

    return make


def has_loss(trainer, expected):
    losses = trainer.evaluate()["eval_loss"], trainer.train().training_loss
    return losses == pytest.approx((expected, expected), rel=1e-5)


def labelled(sample):
    ids, mask = sample["input_ids"], sample["loss_mask"]
    return {"input_ids": ids, "labels": [token if is_kept else -100 for token, is_kept in zip(ids, mask, strict=True)]}


def renamed(name):
    return lambda sample: {"input_ids": sample["input_ids"], name: list(map(int, sample["loss_mask"]))}


def padded_elsewhere(sample):
    ids, filler = sample["input_ids"], [0] * (16 - len(sample["input_ids"]))
    return {"input_ids": ids + filler, "attention_mask": [1] * len(ids) + filler}


def unmasked(sample):
    return {"input_ids": sample["input_ids"]}


FORMS = {
    "loss_mask": None,
    "labels": labelled,
    "completion_mask": renamed("completion_mask"),
    "assistant_masks": renamed("assistant_masks"),
    "attention_mask": padded_elsewhere,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_mask_is_applied_by_default(trainer_for, loose, form):
    expected = loss_alone(tiny(), map(unmasked, DOCUMENTS) if form == "attention_mask" else DOCUMENTS)
    assert has_loss(trainer_for(loose, read={"transform": FORMS[form]}), expected)


@pytest.mark.parametrize("data", ["loose", "packed"])
@pytest.mark.parametrize("case", ["plain", "tokenizer", "all columns", "numpy", "worker"])
def test_tokenized_samples_need_no_collator(trainer_for, tokenizer, request, data, case):
    options = {
        "tokenizer": {"tokenizer": tokenizer},
        "all columns": {"remove_unused_columns": False},
        "numpy": {"read": {"batch_format": "numpy"}},
        "worker": {"dataloader_num_workers": 1},
    }
    assert has_loss(trainer_for(request.getfixturevalue(data), **options.get(case, {})), loss_alone(tiny(), DOCUMENTS))


@pytest.mark.parametrize("form", FORMS)
def test_a_collator_that_ignores_a_mask_is_refused(trainer_for, loose, tokenizer, form):
    def pad_first(samples):
        """The stock collator cannot pad labels."""
        return stock([{"input_ids": each["input_ids"]} for each in samples])

    stock = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = trainer_for(loose, pad_first if form == "labels" else stock, read={"transform": FORMS[form]})
    for action in trainer.train, trainer.evaluate:
        with pytest.raises(shardtool.Error, match=f"ignores the samples' '{form}', .* Leave it out"):
            action()


def test_a_collator_may_apply_the_mask_or_be_rid_of_it(trainer_for, loose, tokenizer):
    def applying(samples):
        return transformers.DataCollatorForSeq2Seq(tokenizer)(list(map(labelled, samples)))

    stock = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    assert has_loss(trainer_for(loose, applying), loss_alone(tiny(), DOCUMENTS))
    assert has_loss(
        trainer_for(loose, stock, read={"transform": unmasked}), loss_alone(tiny(), map(unmasked, DOCUMENTS))
    )


def test_a_mask_that_only_reaches_the_models_keywords_is_refused(trainer_for, packed):
    read = {"transform": lambda pack: {**pack, "labels": pack["input_ids"], "seq_lengths": None}}
    trainer = trainer_for(packed, transformers.default_data_collator, read=read, remove_unused_columns=False)
    with pytest.raises(shardtool.Error, match="default_data_collator, ignores the samples' 'loss_mask'"):
        trainer.train()


def test_a_loss_of_the_users_may_apply_the_mask(trainer_for, loose):
    class Weighing(Trainer):
        loss_is_scaled_for_ga = False

        def compute_loss(self, model, inputs, **_):
            logits, ids = model(input_ids=inputs["input_ids"]).logits, inputs["input_ids"]
            losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
            return losses[inputs["loss_mask"][:, 1:]].mean()

    trainer = trainer_for(loose, kind=Weighing, remove_unused_columns=False)
    assert trainer.train().training_loss == pytest.approx(loss_alone(tiny(), DOCUMENTS), rel=1e-5)


def test_a_model_from_elsewhere_gets_labels_or_is_refused(trainer_for, loose):
    class Unlabelled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny()

        def forward(self, input_ids):
            return self.inner(input_ids=input_ids, labels=input_ids)

    class Labelled(Unlabelled):
        def forward(self, input_ids, labels):
            return self.inner(input_ids=input_ids, labels=labels)

    assert has_loss(trainer_for(loose, model=Labelled()), loss_alone(tiny(), DOCUMENTS))
    cut = {"transform": lambda sample: {name: each[:3] for name, each in sample.items()}}
    with pytest.raises(shardtool.Error, match=r"ignores the samples' 'loss_mask', .* Pass one that reads"):
        trainer_for(loose, model=Unlabelled(), read=cut).train()


def test_a_classifier_is_left_to_the_stock_collator(trainer_for, loose, tokenizer):
    model = transformers.LlamaForSequenceClassification(tiny(pad_token_id=tokenizer.pad_token_id).config)
    read = {"transform": lambda sample: {**sample, "label": sample["input_ids"][0] % 2}}
    (batch,) = trainer_for(loose, model=model, tokenizer=tokenizer, read=read).get_train_dataloader()
    assert sorted(batch["labels"].tolist()) == [0] * 15 + [1] * 15


def test_a_mask_of_another_length_is_refused(trainer_for, loose):
    read = {"transform": lambda sample: {**sample, "input_ids": sample["input_ids"][:2]}}
    with pytest.raises(shardtool.Error, match=r"has 2 input_ids but \d+ values in 'loss_mask'"):
        trainer_for(loose, read=read).train()


@pytest.mark.parametrize("collator", [None, shardtool.collate_packed])
def test_packs_are_laid_out_for_the_model_or_refused(trainer_for, packed, loose, collator):
    assert has_loss(trainer_for(packed, collator, tiny("mpt")), loss_alone(tiny("mpt"), DOCUMENTS))
    for action in "train", "evaluate":
        with pytest.raises(shardtool.Error, match=r"BloomForCausalLM cannot be trained on packs.* without --pack"):
            getattr(trainer_for(packed, collator, tiny("bloom")), action)()
    assert has_loss(trainer_for(loose, model=tiny("bloom")), loss_alone(tiny("bloom"), DOCUMENTS))


def test_a_collator_of_the_users_is_probed_with_the_model(trainer_for, packed, loose):
    def merging(packs):
        batch = apart(packs)
        return {name: batch[name] for name in ("input_ids", "labels")}

    apart, expected = shardtool.packed_collator(tiny()), loss_alone(tiny(), DOCUMENTS)
    assert has_loss(trainer_for(packed, apart), expected)
    with pytest.raises(shardtool.Error, match="With the collator merging, LlamaForCausalLM does not keep documents"):
        trainer_for(packed, merging).train()

    flattening, read = transformers.DataCollatorWithFlattening(), {"transform": labelled}
    assert has_loss(trainer_for(loose, flattening, read=read), expected)
    with pytest.raises(shardtool.Error, match=r"BloomForCausalLM does not keep documents apart.* a row of its own"):
        trainer_for(loose, flattening, tiny("bloom"), read=read).train()


def test_the_stock_collator_is_refused_for_packs_of_plain_text(trainer_for, packed, tokenizer):
    stock = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    with pytest.raises(shardtool.Error, match="ignores the samples' 'seq_lengths'"):
        trainer_for(packed, stock, read={"transform": lambda pack: {**pack, "loss_mask": None}}).train()


def test_packs_are_refused_under_context_parallelism(trainer_for, packed):
    trainer = trainer_for(packed)
    trainer._follow_layout = lambda reader: None  # One process has no peers.
    trainer.get_cp_size = lambda: 2
    with pytest.raises(shardtool.Error, match="Context and sequence parallelism drop the bounds"):
        trainer.train()


def test_masked_padding_is_not_trained_on(loose, tmp_path):
    trainer = Trainer(tiny(), arguments(tmp_path, batch_size=40), train_dataset=loose.reader(40, remainder="mask"))
    assert trainer.train().training_loss == pytest.approx(loss_alone(tiny(), DOCUMENTS), rel=1e-5)
