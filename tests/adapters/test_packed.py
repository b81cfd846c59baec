"""No packed document sees another: a model gets what it needs for that, or is refused."""

import copy
import pickle
import random
import sys

import numpy as np
import pytest

import shardtool
from tests.support.packs import documents_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.frameworks

from tests.adapters.language import documents, same_weights, tiny  # noqa: E402

WIDTH = 40


def pack(samples):
    ids = [token for each in samples for token in each["input_ids"]]
    return {"input_ids": ids + [0] * (WIDTH - len(ids)), "seq_lengths": [len(each["input_ids"]) for each in samples]}


DOCUMENTS = list(documents(6))
PACKS = [pack(DOCUMENTS[:3]), pack(DOCUMENTS[3:])]


@torch.no_grad()
def error_of(model, batch):
    """How far the logits of the packed documents are from those of each one alone."""
    model.eval()
    rows = model(**batch).logits.reshape(len(PACKS), WIDTH, -1)
    packed = torch.cat([row[: sum(each["seq_lengths"])] for row, each in zip(rows, PACKS, strict=True)])
    alone = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids, _ in documents_of(PACKS)]
    return (packed - torch.cat(alone)).abs().max().item()


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "falcon", "gptj", "mpt", "qwen3_moe"])
def test_each_document_is_read_as_if_alone(kind):
    model = tiny(kind)
    collate = pickle.loads(pickle.dumps(shardtool.packed_collator(model)))
    assert error_of(model, collate(PACKS)) < 1e-5
    assert error_of(model, {"input_ids": torch.tensor([each["input_ids"] for each in PACKS])}) > 1e-3
    assert shardtool.packed_collator(model.bfloat16())(PACKS).keys() == collate(PACKS).keys()


@pytest.mark.parametrize("kind", ["mamba", "bloom", "lfm2", "granitemoehybrid", "qwen3_5_text", "qwen3_next"])
def test_a_model_that_cannot_keep_them_apart_is_refused(kind):
    """The last four could, with kernels that need a GPU."""
    with pytest.raises(shardtool.Error, match=r"ForCausalLM cannot be trained on packs: .* without --pack"):
        shardtool.packed_collator(tiny(kind))


def convolution_of_each_document(convolve):
    """As the kernel in causal-conv1d, which begins anew wherever `seq_idx` changes."""

    def kernel(states, weight, bias=None, activation=None, seq_idx=None, **_):
        if seq_idx is None:
            return convolve(states, weight, bias, activation)
        sizes = [row.unique_consecutive(return_counts=True)[1].tolist() for row in seq_idx]
        rows = [row[None].split(each, dim=2) for row, each in zip(states, sizes, strict=True)]
        return torch.cat([torch.cat([convolve(part, weight, bias, activation) for part in row], 2) for row in rows])

    return kernel


def delta_rule_of_each_document(rule):
    """As the kernel in flash-linear-attention, which takes `cu_seqlens` only for a single row."""

    def kernel(query, key, value, g, beta, cu_seqlens=None, **_):
        if cu_seqlens is not None and len(query) != 1:
            raise ValueError("The batch size is expected to be 1 when using cu_seqlens.")
        sizes = [query.shape[1]] if cu_seqlens is None else cu_seqlens.diff().tolist()
        parts = zip(*(each.split(sizes, dim=1) for each in (query, key, value, g, beta)), strict=True)
        return torch.cat([rule(*part, use_qk_l2norm_in_kernel=True)[0] for part in parts], dim=1), None

    return kernel


@pytest.mark.parametrize(("kind", "rows"), [("lfm2", 2), ("qwen3_5_text", 1), ("qwen3_next", 1)])
def test_with_kernels_a_hybrid_gets_seq_idx_and_if_need_be_a_single_row(monkeypatch, kind, rows):
    model = tiny(kind, initializer_range=0.2)
    code = sys.modules[type(model).__module__]
    monkeypatch.setattr(code, "causal_conv1d_fn", convolution_of_each_document(code.causal_conv1d_fn))
    if kind != "lfm2":
        rule = delta_rule_of_each_document(code.torch_chunk_gated_delta_rule)
        monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", rule)
    batch = shardtool.packed_collator(model)(PACKS)
    assert len(batch["input_ids"]) == rows and error_of(model, batch) < 1e-4
    assert error_of(model, {**batch, "seq_idx": None}) > 1e-2


def test_a_faint_leak_is_found(monkeypatch):
    """Only a convolution leaks, as LFM2's did before it refused to, and its weights are as small as at the start."""
    model = tiny("lfm2")
    code = sys.modules[type(model).__module__]
    convolve = code.causal_conv1d_fn
    monkeypatch.setattr(code, "causal_conv1d_fn", lambda *given, **_: convolve(*given))
    with pytest.raises(shardtool.Error, match="documents in one row see each other"):
        shardtool.packed_collator(model)


def test_a_model_that_goes_by_the_place_in_the_row_is_refused():
    model = tiny("gpt2")
    places = lambda _, given: (torch.arange(given[0].shape[1])[None],)  # noqa: E731
    model.transformer.wpe.register_forward_pre_hook(places)
    with pytest.raises(shardtool.Error, match="read differently when it follows another"):
        shardtool.packed_collator(model)


def test_the_probe_leaves_no_trace():
    def draws():
        return random.random(), np.random.random(), torch.rand(1).item()

    def seed():
        transformers.set_seed(1)

    model = tiny("gpt2").train()
    model.transformer.h[0].eval()
    model(input_ids=torch.tensor([[3, 4]]), labels=torch.tensor([[3, 4]])).loss.backward()
    model.register_forward_pre_hook(lambda *_: draws() and None)
    before, gradients = copy.deepcopy(model), [each.grad.clone() for each in model.parameters()]
    seed()
    expected = draws()
    seed()
    shardtool.packed_collator(model)
    assert draws() == expected and same_weights(model, before)
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    assert all(map(torch.equal, gradients, (each.grad for each in model.parameters())))


def test_without_a_model_an_old_transformers_is_refused(monkeypatch):
    model = tiny()
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.27.0")
    from_a_worker = pickle.dumps(shardtool.collate_packed(PACKS))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.57.6")
    for action in lambda: shardtool.collate_packed(PACKS), lambda: pickle.loads(from_a_worker):
        with pytest.raises(shardtool.Error, match=r"Under transformers 4.57.6, .* shardtool.packed_collator\(model\)"):
            action()
    assert error_of(model, shardtool.packed_collator(model)(PACKS).to("cpu")) < 1e-5


def test_context_parallelism_is_refused(monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    model, state = tiny(), accelerate.Accelerator(cpu=True).state
    monkeypatch.setattr(state, "parallelism_config", accelerate.ParallelismConfig(cp_size=2), raising=False)
    for action in lambda: shardtool.collate_packed(PACKS), lambda: shardtool.packed_collator(model):
        with pytest.raises(shardtool.Error, match="Context and sequence parallelism drop the bounds"):
            action()


def test_packs_from_elsewhere_keep_their_labels_and_may_differ_in_length():
    collate = shardtool.packed_collator(tiny())
    packs = [
        {"input_ids": [5, 6, 7, 8, 9], "labels": [-100, -100, 7, 8, 9], "seq_lengths": [3, 2]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 0], "seq_lengths": [3]},
    ]
    assert collate(packs)["labels"].tolist() == [[-100, -100, 7, -100, 9], [-100, 6, -100, -100, -100]]
    assert collate(packs)["seq_idx"].tolist() == [[0, 0, 0, 1, 1], [2, 2, 2, 3, 3]]
    with pytest.raises(shardtool.Error, match="has 2 input_ids, but its seq_lengths add up to 3"):
        collate([{"input_ids": [5, 6], "seq_lengths": [3]}])


def test_flash_attention_gets_the_bounds_of_every_document():
    packs = [{"input_ids": [5, 6, 7, 0], "seq_lengths": [2, 1]}, {"input_ids": [1, 2, 3, 4], "seq_lengths": [4]}]
    collate = shardtool.packed_collator(tiny())
    batch = collate(packs)
    assert batch["position_ids"].tolist() == [[0, 1, 0, 0], [0, 1, 2, 3]]
    assert batch["labels"].tolist() == [[-100, 6, -100, -100], [-100, 2, 3, 4]]
    assert (batch["cu_seq_lens_q"].tolist(), batch["cu_seq_lens_k"].dtype) == ([0, 2, 3, 4, 8], torch.int32)
    assert (batch["max_length_q"], batch["input_ids"].dtype) == (4, torch.int64)
    with pytest.raises(shardtool.Error, match="which `reshard --pack` writes"):
        collate([{"input_ids": [1]}])
