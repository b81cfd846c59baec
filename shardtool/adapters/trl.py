"""TRL's trainers, taking Readers as well as datasets. docs/fine-tuning.md has the details."""

from shardtool.adapters.frameworks import framework
from shardtool.adapters.transformers import Trainer

trl = framework("trl")


class SFTTrainer(Trainer, trl.SFTTrainer):  # type: ignore[name-defined, misc]
    """Its Readers hold any rows that `trl.SFTTrainer` takes, or tokenized samples, or packs."""


class DPOTrainer(Trainer, trl.DPOTrainer):  # type: ignore[name-defined, misc]
    """Its Readers hold any rows that `trl.DPOTrainer` takes."""
