"""Reads sound files."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from nox.errors import InputError, UnsupportedError

try:
    import soundfile
    import soxr
except ImportError as error:
    raise UnsupportedError(f'--audio needs {error.name}; install it with pip install ".[generation]"') from None

Samples = npt.NDArray[np.float32]
_BLOCK_FRAMES = 2**18


class _Stream(soundfile.SoundFile):  # type: ignore[misc]
    """Otherwise soundfile seeks after each block, which makes the MP3 decoder lose its place."""

    def seekable(self) -> bool:
        return False


def read(path: str, rate: int) -> Samples:
    """The mean of the channels, at this many samples a second."""
    try:
        with open(path, "rb") as file, _Stream(file) as sound:
            resampler, parts = soxr.ResampleStream(sound.samplerate, rate, 1), []
            while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                parts.append(resampler.resample_chunk(block.mean(1)))
            parts.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except OSError as error:
        raise InputError(f"cannot read the sound file {path!r}: {error.strerror}") from None
    except (soundfile.LibsndfileError, TypeError) as error:  # a name that ends in .raw is a TypeError
        cause = getattr(error, "error_string", "it has no header").rstrip(".")
        raise InputError(f"cannot read the sound file {path!r} ({cause}); give a WAV, FLAC, MP3 or Ogg file") from None
    samples: Samples = np.concatenate(parts)
    if not len(samples):
        raise InputError(f"the sound file {path!r} is empty: it holds no samples")
    if not np.isfinite(samples).all():
        raise InputError(f"the sound file {path!r} is broken: some of its samples are not finite numbers")
    return samples
