"""TRL's trainers, taking Readers as well as datasets. docs/fine-tuning.md has the details."""

from pathlib import Path
from typing import Any

from shardtool.adapters.frameworks import framework
from shardtool.adapters.transformers import Trainer
from shardtool.core.errors import Error

torch = framework("torch")
trl = framework("trl", "DPOTrainer._load_optimizer_and_scheduler")

_REFERENCE_FILE = "shardtool_reference.pt"


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[name-defined, misc]
    """Its Readers hold any rows that `trl.SFTTrainer` takes, or tokenized samples, or packs."""


class DPOTrainer(Trainer, trl.DPOTrainer):  # type: ignore[name-defined, misc]
    """Its Readers hold any rows that `trl.DPOTrainer` takes."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """`sync_ref_model` changes the reference model, which TRL does not save."""
        is_sharded = self.is_deepspeed_enabled or self.is_fsdp_enabled
        if self.args.sync_ref_model and self.args.should_save and not (is_sharded or self.args.save_only_model):
            folder = self._checkpoint_folder(trial)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.ref_model.state_dict(), folder / _REFERENCE_FILE)
        super()._save_checkpoint(model, trial)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if not (checkpoint and self.args.sync_ref_model and self._train_loader is not None):
            return
        path = Path(checkpoint, _REFERENCE_FILE)
        if path.exists():
            self.ref_model.load_state_dict(torch.load(path, map_location="cpu", weights_only=True))
        elif self.state.global_step >= self.args.ref_model_sync_steps:
            raise Error(
                f"sync_ref_model has changed the reference model, but {checkpoint} does not hold it, as under FSDP, "
                "DeepSpeed or save_only_model. Start a new run with that checkpoint as the model."
            )
