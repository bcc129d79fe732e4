"""GroupNorm in place of BatchNorm, which mixes a batch's samples and keeps their statistics."""

from torch import nn

from fedpeel.errors import InputError
from fedpeel.models.parts import is_frozen_norm
from fedpeel.text import listed

_MOST_GROUPS, _FEWEST_CHANNELS = 32, 4


def replace_batch_norm(network: nn.Module, pretrained: bool) -> None:
    """A frozen one stays, since it treats each sample by itself."""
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
            "pre-trained weights. Set freeze=norm."
        )
    for name, layer in norms.items():
        width = layer.num_features
        # A linear layer's features have no positions, so a small group would keep only their order.
        most = 1 if isinstance(layer, nn.BatchNorm1d) else width // _FEWEST_CHANNELS
        groups = max(n for n in range(1, max(1, min(most, _MOST_GROUPS)) + 1) if width % n == 0)
        new = nn.GroupNorm(groups, width, layer.eps, layer.affine)
        network.set_submodule(name, new.to(layer.weight) if layer.affine else new)
    vars(network)["fedpeel_norms"] = f"BatchNorm is replaced by GroupNorm in {listed(norms, 3)}."
