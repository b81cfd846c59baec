"""Trains on WAV files of 1 to 20 s on two ranks. Each batch takes as many clips as fit a budget of seconds.

    python examples/speech_budget.py

It needs the `media` extra. The clips are made up: each is a noisy vowel, in a folder that names it.
"""

import io
import tempfile
import wave
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

import shardtool

RANKS, BUDGET = 2, 60  # A batch's clips, filled up to the longest, last at most so many seconds.
RATE, FRAME = 8000, 200  # in samples of sound
FORMANTS = {"a": (750, 1200), "i": (280, 2300), "u": (310, 850)}  # in Hz


def record(folder, clips=300):
    chance = np.random.default_rng(0)
    for number in range(clips):
        vowel = chance.choice(list(FORMANTS))
        times = np.arange(int(RATE * np.clip(chance.lognormal(1.4, 0.7), 1, 20))) / RATE
        tones = (np.sin(2 * np.pi * hertz * chance.normal(1, 0.03) * times) for hertz in FORMANTS[vowel])
        sound = sum(tones) + chance.normal(0, 0.5, len(times))
        (folder / vowel).mkdir(parents=True, exist_ok=True)
        with wave.open(str(folder / vowel / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((5000 * sound).astype("<i2").tobytes())


def prepare(folder):
    shardtool.reshard(folder / "clips", folder / "even", world_size=RANKS, jobs=1)
    shardtool.annotate(folder / "even", measure=True, jobs=1)  # which adds `duration`
    shardtool.plan(folder / "even", output=folder / "by-length.json", world_size=RANKS, length="duration")
    shardtool.stage(folder / "by-length.json", to=folder / "local")


def with_spectra(clip):
    with wave.open(io.BytesIO(clip["wav"])) as file:
        sound = torch.from_numpy(np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15).float()
    return {"spectra": torch.fft.rfft(sound.unfold(0, FRAME, FRAME)).abs().log1p(), "vowel": int(clip["cls"])}


def collate(clips):
    """The spectra, filled up with zeros, each clip's number of frames, and the labels."""
    spectra, vowels = [clip["spectra"] for clip in clips], torch.tensor([clip["vowel"] for clip in clips])
    return torch.nn.utils.rnn.pad_sequence(spectra, batch_first=True), torch.tensor(list(map(len, spectra))), vowels


def train(rank, folder):
    torch.manual_seed(0)
    model = torch.nn.Linear(FRAME // 2 + 1, len(FORMANTS), bias=False)  # So a frame of filler adds nothing.
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-2)
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=RANKS)
    parallel_model = torch.nn.parallel.DistributedDataParallel(model)
    options = {"batch_budget": BUDGET, "transform": with_spectra, "rank": rank, "world_size": RANKS}
    reader = shardtool.Reader(folder / "by-length.json", local=folder / "local", **options)
    loader = shardtool.Loader(reader, collate_fn=collate)

    for epoch in range(3):
        totals = torch.zeros(4)
        for spectra, frames, vowels in loader:
            logits = parallel_model(spectra).sum(dim=1) / frames[:, None]
            loss = torch.nn.functional.cross_entropy(logits, vowels, reduction="sum")
            # DDP averages the ranks' gradients. So a sum over their mean count of clips weighs all clips alike.
            clips = torch.tensor(len(vowels))
            dist.all_reduce(clips)
            optimizer.zero_grad()
            (loss / (clips / RANKS)).backward()
            optimizer.step()
            totals += torch.tensor([loss.item(), len(vowels), frames.sum(), len(frames) * frames.max()])
        dist.all_reduce(totals)
        loss, clips, real, room = totals.tolist()
        if rank == 0:
            summary = f"{clips:.0f} clips in {len(loader)} steps, {1 - real / room:.0%} filler"
            print(f"epoch {epoch}: {summary}, loss {loss / clips:.4f}", flush=True)
    del parallel_model  # It holds the group, whose threads could abort the program at exit.
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(Path(name, "clips"))
        prepare(Path(name))
        torch.multiprocessing.spawn(train, (Path(name),), RANKS)
