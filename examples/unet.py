"""A small 3D U-Net and its loss, for the examples."""

import torch
from torch import nn
from torch.nn import functional


def block(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv3d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.LeakyReLU())


class UNet(nn.Module):
    """Patch sizes must be multiples of 4."""

    def __init__(self, channels: int, classes: int, width: int = 8) -> None:
        super().__init__()
        self.enter = block(channels, width)
        self.down = nn.ModuleList(nn.Sequential(block(w, 2 * w, 2), block(2 * w, 2 * w)) for w in (width, 2 * width))
        self.up = nn.ModuleList(nn.ConvTranspose3d(2 * w, w, 2, 2) for w in (2 * width, width))
        self.merge = nn.ModuleList(block(w, w) for w in (2 * width, width))
        self.classify = nn.Conv3d(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.enter(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(up(x) + levels.pop())
        return self.classify(x)


def dice_and_cross_entropy(logits: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    target = label[:, 0].long()
    predicted, true = logits.softmax(1), functional.one_hot(target, logits.shape[1]).movedim(-1, 1)
    dice = (2 * (predicted * true).sum((0, 2, 3, 4)) + 1) / ((predicted + true).sum((0, 2, 3, 4)) + 1)
    return functional.cross_entropy(logits, target) + 1 - dice[1:].mean()
