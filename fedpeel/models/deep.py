"""The networks that torchvision defines, fitted to the data's channels and to small images.

With its ImageNet stem, such a network reduces a 32 px image to a 1×1 map. `small-stem` leaves 4×4.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from fedpeel.models.convolutional import Shape, image_shape

_BLOCKS = {
    4: (1,),
    6: (1, 1),
    8: (1, 1, 1),
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _resnet(depth: int) -> Callable[..., nn.Module]:
    def build(
        num_classes: int,
        input_shape: Shape,
        small_stem: bool = False,
        skip: bool = True,
        torch_init: bool = False,
    ) -> nn.Module:
        from torchvision.models import resnet

        stages = _BLOCKS[depth]
        block = resnet.Bottleneck if depth >= 50 else resnet.BasicBlock
        network = resnet.ResNet(block, [*stages, 1, 1, 1][:4], num_classes)
        if len(stages) < 4:
            for number in range(len(stages) + 1, 5):
                setattr(network, f"layer{number}", nn.Identity())
            network.fc = nn.Linear(32 * 2 ** len(stages), num_classes)
        if small_stem:
            network.maxpool = nn.Identity()
        for name, module in list(network.named_modules()):
            if isinstance(module, block) and not skip:
                network.set_submodule(name, _without_skip(module))
        fitted = _with_stem(network, "conv1", input_shape, small_stem)
        for module in fitted.modules():
            if torch_init and isinstance(module, nn.Conv2d):
                module.reset_parameters()
        return fitted

    build.__doc__ = (
        f"ResNet-{depth}.\n\n`small-stem` gives it the CIFAR stem: 3×3, with no pooling. "
        "`skip=false` removes its skip connections.\n`torch-init` gives its convolutions torch's "
        "initial weights, which are smaller than torchvision's."
    )
    return build


def _without_skip(block: nn.Module) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number in (1, 2, 3):
        if hasattr(block, f"conv{number}"):
            layers |= {name: getattr(block, name) for name in (f"conv{number}", f"bn{number}")}
            layers[f"relu{number}"] = nn.ReLU(inplace=True)
    return nn.Sequential(layers)


RESNETS = {f"resnet{depth}": _resnet(depth) for depth in _BLOCKS}


def googlenet(
    num_classes: int, input_shape: Shape, small_stem: bool = False, transform_input: bool = False
) -> nn.Module:
    """GoogLeNet without its auxiliary heads. `small-stem` drops two of its five halvings.

    `transform-input` applies the input scaling that torchvision's weights expect. It is turned on
    by default with those weights.
    """
    import torchvision

    network = torchvision.models.GoogLeNet(num_classes, False, transform_input, init_weights=False)
    if small_stem:
        network.maxpool1 = nn.Identity()
    return _with_stem(network, "conv1.conv", input_shape, small_stem)


def mobilenet_v2(num_classes: int, input_shape: Shape, small_stem: bool = False) -> nn.Module:
    """MobileNetV2. `small-stem` drops two of its five halvings."""
    import torchvision

    network = torchvision.models.MobileNetV2(num_classes)
    if small_stem:
        network.features[2].conv[1][0].stride = (1, 1)
    return _with_stem(network, "features.0.0", input_shape, small_stem)


def classifier_names() -> list[str]:
    """Return the names of all of torchvision's classifiers, with `-` for `_`."""
    from torchvision import models

    return [name.replace("_", "-") for name in models.list_models(module=models)]


def classifier(name: str) -> Callable[..., nn.Module]:
    """Return a model function for one of torchvision's classifiers."""

    def build(num_classes: int, input_shape: Shape) -> nn.Module:
        from torchvision import models

        channels, side, _ = image_shape(input_shape, smallest=1)
        options: dict[str, Any] = {"image_size": side} if name.startswith("vit") else {}
        if name.startswith("inception"):
            options = {"aux_logits": False, "init_weights": False}
        network: nn.Module = models.get_model(
            name.replace("-", "_"), num_classes=num_classes, **options
        )
        if name.startswith("mnasnet"):
            # Its own loader refuses tensors that come without torch's version metadata.
            usual = partial(nn.Module._load_from_state_dict, network)
            vars(network)["_load_from_state_dict"] = usual
        if channels == 1:
            network.register_forward_pre_hook(as_colour)
        return network

    def inception(num_classes: int, input_shape: Shape, transform_input: bool = False) -> nn.Module:
        network: Any = build(num_classes, input_shape)
        network.transform_input = transform_input
        return network  # type: ignore[no-any-return]

    build.__doc__ = inception.__doc__ = f"torchvision's {name}."
    return inception if name.startswith("inception") else build


def as_colour(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Repeat a grey image's channel three times. This is a forward pre-hook."""
    return (inputs[0].expand(-1, 3, -1, -1),)


def _with_stem(network: nn.Module, name: str, input_shape: Shape, small: bool) -> nn.Module:
    """Replace the first convolution if the data has other channels, or if `small` asks for 3×3."""
    channels, _, _ = image_shape(input_shape, smallest=1)
    old: Any = network.get_submodule(name)
    if small or channels != old.in_channels:
        size, stride = (3, 1) if small else (old.kernel_size[0], old.stride)
        stem = nn.Conv2d(channels, old.out_channels, size, stride, padding=size // 2, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        network.set_submodule(name, stem)
    return network
