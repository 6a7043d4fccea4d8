"""The zoo's networks: post-norm encoders whose layer norm only subtracts the mean."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

MAX_TOKENS = 64
IMAGE_SIDE = 28
PATCH_SIDE = 7


@dataclass(frozen=True)
class Size:
    """The dimensions of an encoder."""

    width: int
    layers: int
    heads: int
    head_width: int
    hidden: int


class MeanNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.gain * (x - x.mean(-1, keepdim=True)) + self.bias


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size
        inner = size.heads * size.head_width
        self.query, self.key, self.value = (nn.Linear(size.width, inner) for _ in range(3))
        self.merge = nn.Linear(inner, size.width)
        self.feed_forward = nn.Sequential(
            nn.Linear(size.width, size.hidden), nn.ReLU(), nn.Linear(size.hidden, size.width)
        )
        self.first_norm, self.second_norm = MeanNorm(size.width), MeanNorm(size.width)
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        split = (x.shape[0], -1, self.size.heads, self.size.head_width)
        q, k, v = (f(x).reshape(split).transpose(1, 2) for f in (self.query, self.key, self.value))
        weights = (q @ k.transpose(2, 3) / self.size.head_width**0.5).softmax(-1)
        attended = self.merge((weights @ v).transpose(1, 2).flatten(2))
        x = self.first_norm(x + self.dropout(attended))
        return self.second_norm(x + self.dropout(self.feed_forward(x)))


class Encoder(nn.Module):
    """Learnt positions, transformer blocks, the mean over the tokens and a linear classifier."""

    def __init__(self, size: Size, tokens: int, classes: int) -> None:
        super().__init__()
        self.positions = nn.Embedding(tokens, size.width)
        nn.init.normal_(self.positions.weight, std=0.02)
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.classifier = nn.Linear(size.width, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.positions(torch.arange(x.shape[1]))
        return self.classifier(self.blocks(x).mean(1))


class TextClassifier(nn.Module):
    """Token ids of unpadded sentences to logits."""

    def __init__(self, size: Size, vocabulary: int, classes: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, size.width)
        nn.init.normal_(self.words.weight, std=0.02)
        self.encoder = Encoder(size, MAX_TOKENS, classes)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.words(input_ids)
        if self.training:  # the data sets are small; noise delays learning them by heart
            x = x + 0.1 * torch.randn_like(x)
        return self.encoder(x)


class ImageClassifier(nn.Module):
    """Grey images with values in [0, 1] to logits."""

    def __init__(self, size: Size, classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, size.width, PATCH_SIDE, stride=PATCH_SIDE)
        self.encoder = Encoder(size, (IMAGE_SIDE // PATCH_SIDE) ** 2, classes)
        nn.init.normal_(self.encoder.positions.weight, std=0.5)

    def forward(self, image: Tensor) -> Tensor:
        if self.training:
            image = image.roll(torch.randint(-1, 2, (2,)).tolist(), (2, 3))
            image = image + 0.1 * torch.randn_like(image)
        return self.encoder(self.patches(image).flatten(2).transpose(1, 2))
