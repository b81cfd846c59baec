"""The Reader's state in a Hugging Face Trainer's checkpoints, and the moment to take one on SIGTERM."""

import json
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardtool.adapters.torch import Loader
from shardtool.core.errors import Error, explaining_os_errors
from shardtool.documents.state import STATE_FILE


def save_state(checkpoint: Path, state: dict[str, Any]) -> None:
    checkpoint.mkdir(parents=True, exist_ok=True)
    (checkpoint / STATE_FILE).write_text(json.dumps(state, indent=2) + "\n")


def resume(loader: Loader, checkpoint: str) -> tuple[int, int, int]:
    """Loads the state. Returns the epoch and the batch to start at, and how many steps were taken."""
    loader.load_state_dict(_saved_state(checkpoint))
    done = loader.reader.steps_done()
    epoch, batch = (loader.epoch + 1, 0) if done == len(loader) else (loader.epoch, done)
    return epoch, batch, json.loads(Path(checkpoint, "trainer_state.json").read_bytes())["global_step"]


def _saved_state(checkpoint: str) -> Any:
    path = Path(checkpoint, STATE_FILE)
    way_out = "Resume from another checkpoint, or pass ignore_data_skip=True to start the epoch again."
    if not path.exists():
        raise Error(f"{path} is missing, so the position in the data is unknown. {way_out}")
    try:
        with explaining_os_errors():
            return json.loads(path.read_bytes())
    except ValueError as error:
        raise Error(f"{path} is damaged ({error}). {way_out}") from None


class _JitBetweenSteps(JITCheckpointCallback):
    """Saves only between steps, and on all ranks at the same one.

    The stock callback also saves in mid-step, with random states that a resume cannot match. And each rank goes by its
    own timer, so one may stop while the others wait for it in the next step.
    """

    trainer: Any
    jit_manager: Any

    def __init__(self, stock: Any) -> None:
        self.trainer, self.jit_manager = stock.trainer, stock.jit_manager
        self._has_saved = False

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        pass

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        is_requested = torch.tensor([int(self.jit_manager.is_checkpoint_requested)], device=args.device)
        if self.trainer.accelerator.gather(is_requested).any():
            control.should_save, control.should_training_stop, self._has_saved = False, True, True
            self.jit_manager.execute_jit_checkpoint()

    on_step_begin = on_step_end

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._has_saved:
            self.on_step_end(args, state, control)
        if self._has_saved:  # Trainer may have run a batch since, so a checkpoint of its own would be a worse one.
            control.should_save = self._has_saved = False


def save_between_steps(callbacks: list[Any]) -> None:
    callbacks[:] = [_JitBetweenSteps(each) if type(each) is JITCheckpointCallback else each for each in callbacks]
