"""A Hugging Face Trainer that takes Readers as datasets and does not split them again."""

from shardtool.adapters.frameworks import framework

# Trainer's methods that ours overrides or calls. If one were renamed, samples could be lost or repeated in silence.
_METHODS = (
    "_get_num_items_in_batch",
    "_get_output_dir",
    "_init_training_state",
    "_inner_training_loop",
    "_run_epoch",
    "_save_checkpoint",
    "_set_signature_columns_if_needed",
    "evaluate",
    "evaluation_loop",
    "get_batch_samples",
    "get_cp_size",
    "get_eval_dataloader",
    "get_resumed_dataloader",
    "get_sp_size",
    "get_test_dataloader",
    "get_tp_size",
    "get_train_dataloader",
    "log",
    "loss_is_scaled_for_ga",
    "num_examples",
    "predict",
    "prediction_step",
    "set_initial_training_values",
    "training_step",
)

# These come first, to explain a framework that is absent or too old.
framework("torch")
framework("accelerate", "state.GradientState._add_dataloader", "state.GradientState._remove_dataloader")
framework("transformers", *(f"Trainer.{name}" for name in _METHODS))

from shardtool.adapters.transformers.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
