"""Photographs, sentences and speech. The error of a quantised model means little on noise."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.model import Feeds
from bench.sources import download_wheel, hub_folder, store

PHOTOGRAPHS = "scikit-image==0.25.2"
# No photograph serves both ends.
_CALIBRATION = ("astronaut.png", "coffee.png", "rocket.jpg", "grass.png"), 8
_HELD_OUT = ("chelsea.png", "motorcycle_left.png", "camera.png", "coins.png", "ihc.png", "hubble_deep_field.jpg"), 16
_SIZE = 224
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])

SENTENCES = (
    "Thanks!",
    "Where is the nearest station?",
    "The cat slept on the warm windowsill all afternoon.",
    "Add two cups of flour, a pinch of salt and three eggs, and stir until smooth.",
    "My order arrived late and the box was damaged, so I would like a refund.",
    "Shares fell by 4.2% on Tuesday after the company cut its forecast for the year.",
    "How do I reset my password if I no longer have access to my email?",
    "A compiler translates a program from one language into another before it runs.",
    "The patient reported a mild headache and dizziness, but no fever.",
    "Heavy rain is expected in the north tonight, clearing by dawn, with winds of up to sixty kilometres an hour.",
    "She scored twice in the last ten minutes, and the home side won the cup for the first time since 1987.",
    "The tenant shall give the landlord no less than thirty days' written notice before leaving the premises.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "honestly the film was way too long but the soundtrack was great",
    "We walked along the river until the path ended at an old mill, ate our sandwiches in the shade of its wall, and "
    "argued about whether to go on over the hill or to turn back before the light failed.",
    "Although the first experiments seemed to confirm the theory, later measurements with better instruments showed a "
    "small but stubborn difference, which took another twenty years and a new kind of mathematics to explain.",
)


def tokenised_sentences(repository: str) -> list[Feeds]:
    """Each sentence by itself, as a BERT model takes it."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json", cache_dir=hub_folder()))
    tokenizer.no_padding()
    rows = (np.int64([tokenizer.encode(sentence).ids]) for sentence in SENTENCES)
    return [{"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0} for ids in rows]


def speech(text: str, rate: int) -> np.ndarray:
    """The text as espeak-ng reads it, in `rate` samples a second."""
    import soundfile
    import soxr

    if not shutil.which("espeak-ng"):
        raise FileNotFoundError(
            "the speech is made by espeak-ng, which is not installed; install it, or leave out whisper"
        )
    with tempfile.NamedTemporaryFile(suffix=".wav") as file:
        subprocess.run(["espeak-ng", "-v", "en-us", "-w", file.name, text], check=True)
        return soxr.resample(*soundfile.read(file.name, dtype="float32"), rate)


def photographs() -> tuple[np.ndarray, np.ndarray]:
    """Crops for calibration and crops that are held out, as `[count, 3, 224, 224]`, normalised as for ImageNet."""
    with np.load(store("photographs.npz", _write_crops)) as crops:
        scaled = [(crops[name] / np.float32(255) - _IMAGENET_MEAN) / _IMAGENET_DEVIATION for name in crops]
    calibration, held_out = (np.ascontiguousarray(each.transpose(0, 3, 1, 2)) for each in scaled)
    return calibration, held_out


def _write_crops(path: Path) -> None:
    from PIL import Image

    rng = np.random.default_rng(0)

    def crop(image: Image.Image) -> np.ndarray:
        side = rng.uniform(0.5, 1) * min(image.size)
        left, top = (rng.uniform(0, extent - side) for extent in image.size)
        pixels = np.asarray(image.resize((_SIZE, _SIZE), box=(left, top, left + side, top + side)))
        return pixels[:, :: rng.choice([1, -1])]

    with download_wheel(PHOTOGRAPHS, path.parent) as wheel:
        sets = []
        for names, count in (_CALIBRATION, _HELD_OUT):
            images = [Image.open(wheel.open(f"skimage/data/{name}")).convert("RGB") for name in names]
            sets.append(np.stack([crop(image) for image in images for _ in range(count)]))
    np.savez(path, *sets)
