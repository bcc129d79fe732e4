"""GroupNorm in place of BatchNorm, which mixes a batch's samples and keeps their statistics."""

from torch import nn

from fedpeel.errors import InputError
from fedpeel.models.parts import is_frozen_norm
from fedpeel.text import listed

_MOST_GROUPS = 32
_FEWEST_CHANNELS = 4


def replace_batch_norm(network: nn.Module, pretrained: bool) -> None:
    """Replace the network's BatchNorm layers by GroupNorm, in place.

    A frozen BatchNorm stays, because it treats each sample by itself.
    """
    norms = {
        name: layer
        for name, layer in network.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not is_frozen_norm(layer)
    }
    if not norms:
        return
    if pretrained:
        raise InputError(
            f"BatchNorm ({listed(norms, 3)}) is refused: GroupNorm in its place would spoil the "
            "pre-trained weights. Set freeze=norm.",
            code="model.pretrained-batch-norm",
        )
    for name, layer in norms.items():
        new = nn.GroupNorm(_groups_for(layer), layer.num_features, layer.eps, layer.affine)
        network.set_submodule(name, new.to(layer.weight) if layer.affine else new)
    vars(network)["fedpeel_norms"] = f"BatchNorm is replaced by GroupNorm in {listed(norms, 3)}."


def _groups_for(layer: nn.modules.batchnorm._BatchNorm) -> int:
    """Return the largest number of equal groups that leaves each group enough channels."""
    if isinstance(layer, nn.BatchNorm1d):
        # A linear layer's features have no positions, so a small group would keep only their order.
        return 1
    width = layer.num_features
    most = max(1, min(width // _FEWEST_CHANNELS, _MOST_GROUPS))
    return max(count for count in range(1, most + 1) if width % count == 0)
