"""The form in which a client's update travels."""

from fedpeel.trees import Tree


class Codec:
    """It changes nothing. Its subclasses compress or mask."""

    def encode(self, update: Tree, received: Tree, state: Tree) -> Tree:
        """On the client. What it leaves in `state`, such as a residual, lasts to the next round."""
        return update

    def decode(self, encoded: Tree, sent: Tree) -> Tree:
        """On the server, before any check. `sent` is what the client has `received`."""
        return encoded
