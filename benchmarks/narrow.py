"""ResNet-18 with a quarter of its channels, so that one core can train it for long enough."""

from collections import OrderedDict

from torch import nn
from torchvision.models.resnet import BasicBlock


def resnet18(num_classes, width=16):
    """Return the network, with the ImageNet stem, torchvision's names and torch's first weights."""
    layers = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
        layer1=nn.Sequential(BasicBlock(width, width), BasicBlock(width, width)),
    )
    for stage in (2, 3, 4):
        before, width = width, 2 * width
        skip = nn.Sequential(nn.Conv2d(before, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        layers[f"layer{stage}"] = nn.Sequential(
            BasicBlock(before, width, 2, skip), BasicBlock(width, width)
        )
    layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    return nn.Sequential(layers | {"fc": nn.Linear(width, num_classes)})
