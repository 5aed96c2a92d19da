"""The models that are trained, each with its optimiser and its batches. The data is random and seeded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    batch: Callable[[int, int], Batch]
    shapes: Mapping[str, Sequence[Any]]
    sizes: Sequence[tuple[int, int]]  # the batch and the length or the side; the first is the top of the domain
    least: tuple[int, int]

    @property
    def domain(self) -> dict[str, tuple[int, int]]:
        return dict(zip(("batch", "size"), zip(self.least, self.sizes[0])))

    def build(self, dropout: bool = True) -> nn.Module:
        torch.manual_seed(0)
        model = self.model().train()
        for module in () if dropout else model.modules():
            if isinstance(module, nn.Dropout):
                module.p = 0
        return model

    def optimizer_of(self, model: nn.Module) -> torch.optim.Optimizer:
        return self.optimizer([x for x in model.parameters() if x.requires_grad], fused=True)

    def batches(self, sizes: Sequence[tuple[int, int]] | None = None) -> list[Batch]:
        torch.manual_seed(1)
        return [self.batch(*each) for each in sizes or self.sizes]


def torch_step(forward: Callable[..., Any], optimizer: torch.optim.Optimizer, batch: Batch) -> torch.Tensor:
    """Gives the loss. The model's other results are dropped first, or they would count in the peak of memory."""
    result = forward(**batch)
    loss: torch.Tensor = getattr(result, "loss", result)
    del result
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def _minilm() -> nn.Module:
    from transformers import BertForSequenceClassification

    return BertForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", num_labels=4)


def _padded_text(vocabulary: int, batch: int, length: int) -> Batch:
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    return {"input_ids": torch.randint(1000, vocabulary, (batch, length)) * mask, "attention_mask": mask.long()}


def _sentences(batch: int, length: int) -> Batch:
    return _padded_text(30522, batch, length) | {"labels": torch.randint(4, (batch,))}


class _BasicBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)
        shortcut = [nn.Conv2d(before, after, 1, stride, bias=False), nn.BatchNorm2d(after)]
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """Its layers have the names of timm's checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        for i, (before, after) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
            self.add_module(f"layer{i}", nn.Sequential(_BasicBlock(before, after), _BasicBlock(after, after)))
        self.fc = nn.Linear(512, 1000)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)
        for i in range(1, 5):
            x = self.get_submodule(f"layer{i}")(x)
        return nn.functional.cross_entropy(self.fc(x.mean((2, 3))), labels)


def _resnet18() -> nn.Module:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model


def _images(batch: int, side: int) -> Batch:
    return {"images": torch.randn(batch, 3, side, side), "labels": torch.randint(1000, (batch,))}


class _Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(10_000, 128, padding_idx=0)
        self.lstm = nn.LSTM(128, 256, batch_first=True, bidirectional=True)
        self.dropout, self.head = nn.Dropout(0.3), nn.Linear(512, 17)

    def forward(self, words: torch.Tensor, tags: torch.Tensor) -> torch.Tensor:
        scores = self.head(self.dropout(self.lstm(self.words(words))[0]))
        return nn.functional.cross_entropy(scores.flatten(0, 1), tags.flatten())


def _tagged(batch: int, length: int) -> Batch:
    words = _padded_text(10_000, batch, length)["input_ids"]
    return {"words": words, "tags": (words % 17).masked_fill(words == 0, -100)}


def _lora() -> nn.Module:
    import peft
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, use_cache=False
    )
    return peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=0.05, task_type="CAUSAL_LM"))


def _continuations(batch: int, length: int) -> Batch:
    text = _padded_text(49152, batch, length)
    return text | {"labels": text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)}


_TEXT = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "size"))
_ALL = [
    Workload(
        "minilm", _minilm, partial(torch.optim.AdamW, lr=2e-5), _sentences, _TEXT | {"labels": ["batch"]},
        [(16, 128), (8, 97), (16, 42), (11, 64)], (1, 4),
    ),
    Workload(
        "resnet18", _resnet18, partial(torch.optim.SGD, lr=2e-6, momentum=0.9, weight_decay=1e-4), _images,
        {"images": ["batch", 3, "size", "size"], "labels": ["batch"]},
        [(16, 160), (8, 128), (12, 112), (16, 96)], (2, 64),
    ),
    Workload(
        "lstm", _Tagger, partial(torch.optim.Adam, lr=1e-3), _tagged,
        dict.fromkeys(("words", "tags"), ("batch", "size")),
        [(32, 64), (32, 23), (17, 40), (32, 37)], (1, 2),
    ),
    Workload(
        "lora", _lora, partial(torch.optim.AdamW, lr=2e-5), _continuations, _TEXT | {"labels": ("batch", "size")},
        [(4, 128), (2, 97), (4, 42), (3, 64)], (1, 4),
    ),
]  # fmt: skip
WORKLOADS = {each.name: each for each in _ALL}
