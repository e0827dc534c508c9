"""Two trained speech models, built around the weights in their packages, and speech to give them.

    pip install --no-deps resemblyzer silero-vad
    apt install pocketsphinx-testdata

Neither package is imported, so none of their dependencies is needed.
"""

import wave
from importlib.util import find_spec
from math import log
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fastrnn.models.nmt.old_format import load_old_format

State = tuple[Tensor, Tensor]

RATE = 16000
SPEECH = Path("/usr/share/pocketsphinx/test/data")


def package_file(package: str, name: str) -> Path | None:
    spec = find_spec(package)
    return Path(spec.origin).parent / name if spec and spec.origin else None


def recordings(folder: Path) -> list[Tensor]:
    """The samples of each 16-bit, 16 kHz recording under `folder`, from -1 to 1."""
    found = []
    for path in sorted([*folder.rglob("*.wav"), *folder.rglob("*.raw")]):
        if path.suffix == ".wav":
            with wave.open(str(path)) as file:
                data = file.readframes(file.getnframes())
        else:
            data = path.read_bytes()
        found.append(torch.frombuffer(bytearray(data), dtype=torch.int16) / 32768)
    return found


def mel_power(samples: Tensor, bands: int = 40, window: int = 400, hop: int = 160) -> Tensor:
    """[frames, bands] on Slaney's scale, with no logarithm: it spans many orders of magnitude."""
    growth = log(6.4) / 27  # Of the frequency for each mel, from 1 kHz up.
    mels = torch.linspace(0, 15 + log(RATE / 2000) / growth, bands + 2)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * (growth * (mels - 15)).exp())[:, None]
    hertz = torch.linspace(0, RATE / 2, window // 2 + 1)
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = torch.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
    taper = torch.hann_window(window)
    spectrum = samples.stft(window, hop, window=taper, pad_mode="constant", return_complex=True)
    return (triangles.clamp(min=0) * 2 / (high - low) @ spectrum.abs().square()).T


def utterance_windows(samples: Tensor, frames: int = 160) -> Tensor:
    """[windows, frames, 40], as Resemblyzer takes them. It raises quiet speech to -30 dBFS."""
    gain = (10 ** (-30 / 20) / samples.square().mean().sqrt()).clamp(min=1)
    mels = mel_power(samples * gain)
    mels = functional.pad(mels, (0, 0, 0, max(frames - len(mels), 0)))
    return mels.unfold(0, frames, frames // 2).transpose(1, 2)


class SpeakerEncoder(nn.Module):
    """Resemblyzer's encoder."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.lstm = nn.LSTM(40, 256, 3, batch_first=True)
        self.linear = nn.Linear(256, 256)
        with weights.open("rb") as file:
            saved = load_old_format(file, {})["model_state"]
        self.load_state_dict({name: saved[name] for name in self.state_dict()})

    def forward(self, mels: Tensor) -> Tensor:
        _, (h, _) = self.lstm(mels)
        return functional.normalize(self.linear(h[-1]).relu())


class VoiceDetector(nn.Module):
    """Silero VAD at 16 kHz. A call takes 64 samples of context and 512 new ones."""

    def __init__(self, weights: Path) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, stride=128, bias=False)
        self.conv1 = nn.Conv1d(129, 128, 3, padding=1)
        self.conv2 = nn.Conv1d(128, 64, 3, stride=2, padding=1)
        self.conv3 = nn.Conv1d(64, 64, 3, stride=2, padding=1)
        self.conv4 = nn.Conv1d(64, 128, 3, padding=1)
        self.lstm_cell = nn.LSTMCell(128, 128)
        self.final_conv = nn.Conv1d(128, 1, 1)
        self.load_state_dict(load_file(weights))

    def forward(self, samples: Tensor, state: State | None) -> tuple[Tensor, State]:
        """The probability of speech, and the next state."""
        spectrum = self.stft_conv(functional.pad(samples, (0, 64), "reflect").unsqueeze(1))
        x = torch.hypot(*spectrum.chunk(2, 1))
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        h, c = self.lstm_cell(x.squeeze(2), state)
        return self.final_conv(h.relu().unsqueeze(2)).sigmoid().squeeze(2), (h, c)
