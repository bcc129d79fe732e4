"""Makes SimCLR's random views of a whole batch on its device, with new draws for each image."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

_LUMA = (0.299, 0.587, 0.114)
# RGB to brightness and two axes of colour, in whose plane a change of hue is a rotation.
_YIQ = (_LUMA, (0.596, -0.274, -0.322), (0.211, -0.523, 0.312))
_RGB = torch.tensor(_YIQ).inverse().tolist()


def view(images: Tensor, pixels: bool = True, wide_blur: bool = False) -> Tensor:
    """Return the images randomly cropped, flipped, jittered, greyed and blurred.

    With `pixels`, the values run from −1 to 1, and are kept in that range.
    """
    changed = recolour(resized_crop(images))
    changed = blur(changed.clamp(-1, 1) if pixels else changed, wide_blur)
    return torch.empty_like(images).copy_(changed)  # keeps the input's memory layout


def resized_crop(images: Tensor) -> Tensor:
    """Return a random crop of each image at full size, mirrored with probability one half.

    A crop has 0.2 to 1 of the area, and an aspect ratio from 3/4 to 4/3.
    """
    area = _uniform(images, 0.2, 1)
    stretch = _uniform(images, math.log(3 / 4), math.log(4 / 3)).exp()
    width, height = (area * stretch).sqrt().clamp(max=1), (area / stretch).sqrt().clamp(max=1)
    left, top = ((1 - side) * _uniform(images, -1, 1) for side in (width, height))
    width, zero = torch.where(_chance(images, 0.5), -width, width), torch.zeros_like(area)
    maps = torch.stack([width, zero, left, zero, height, top], 1).view(-1, 2, 3)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


def recolour(images: Tensor) -> Tensor:
    """Return the images with jittered colours.

    With probability 0.8, brightness, contrast and saturation change by up to ±0.4, and the hue by
    up to ±0.1 of a turn. An image then turns grey with probability 0.2. All of these are linear in
    the colours, so one matrix applies them.
    """
    jittered = _chance(images, 0.8)
    brightness, contrast, saturation, turn = (
        torch.where(jittered, _uniform(images, -most, most), 0) for most in (0.4, 0.4, 0.4, 0.1)
    )
    light = (images.flatten(2) + 1) / 2
    if images.shape[1] == 3:
        chroma = torch.where(_chance(images, 0.2), 0, 1 + saturation)
        cos, sin = chroma * (2 * math.pi * turn).cos(), chroma * (2 * math.pi * turn).sin()
        one, zero = torch.ones_like(cos), torch.zeros_like(cos)
        mixing = torch.stack([one, zero, zero, zero, cos, -sin, zero, sin, cos], 1).view(-1, 3, 3)
        there, back = colour_matrices(images.device).unbind()
        mean, light = (light.mean(2) @ there[0])[:, None, None], back @ mixing @ there @ light
    else:
        mean = light.mean((1, 2), keepdim=True)
    light = (1 + brightness[:, None, None]) * (light + contrast[:, None, None] * (light - mean))
    return (2 * light - 1).reshape(images.shape)


def blur(images: Tensor, wide: bool = False) -> Tensor:
    """Return the images, each blurred with probability one half by a σ of 0.1 to 2 pixels.

    Unless it is `wide`, the Gaussian is cut to a tenth of the side, which is 3 pixels of 32.
    """
    sigma = torch.where(_chance(images, 0.5), _uniform(images, 0.1, 2), 0.01)

    def weights(side: int) -> Tensor:
        places = torch.arange(side, device=images.device)
        gaps = (places[:, None] - places).abs()
        bell = (-0.5 * (gaps / sigma[:, None, None]).square()).clamp(min=-30).exp()
        bell = bell * (gaps <= (side if wide else max(1, side // 20)))
        return (bell / bell.sum(2, keepdim=True))[:, None]

    return weights(images.shape[2]) @ images @ weights(images.shape[3]).transpose(2, 3)


@cache
def colour_matrices(device: torch.device) -> Tensor:
    """Return the matrices to and from YIQ, cached since a CUDA graph cannot copy from the host."""
    return torch.tensor([_YIQ, _RGB], device=device)


def _uniform(images: Tensor, low: float, high: float) -> Tensor:
    return low + (high - low) * torch.rand(len(images), device=images.device)


def _chance(images: Tensor, probability: float) -> Tensor:
    return _uniform(images, 0, 1) < probability
