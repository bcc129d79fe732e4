"""The names under which the server knows a site's data and states.

Their own names are hashes of their content, which would let the server confirm a guess of it.
"""

from typing import Any

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedpeel.cipher import derived
from fedpeel.runs.folder import RunFolder
from fedpeel.transport.messages import Reply, Request, Setup, TrainRequest


class Aliases:
    """A keyed permutation of 128-bit hashes. One block of AES is exactly that."""

    def __init__(self, secret: bytes) -> None:
        self._cipher = Cipher(algorithms.AES(derived(secret, "aliases")), modes.ECB())

    def of(self, name: str) -> str:
        return self._cipher.encryptor().update(bytes.fromhex(name)).hex()

    def behind(self, alias: str) -> str:
        return self._cipher.decryptor().update(bytes.fromhex(alias)).hex()

    def in_reply(self, reply: Reply) -> Reply:
        return reply.renamed({name: self.of(name) for name in reply.state_names()})

    def with_own_digest(self, setup: Setup, site: str) -> Setup:
        """Return the setup with the digest of this site's data in place of its alias."""
        assert setup.agreement is not None
        sites = tuple(
            (name, self.behind(alias) if name == site else alias)
            for name, alias in setup.agreement.sites
        )
        agreement = setup.agreement.model_copy(update={"sites": sites})
        return setup.model_copy(update={"agreement": agreement})

    def in_request(self, request: Request, folder: RunFolder) -> Request:
        """Return the request with the states' own names. One that the server made has no alias."""
        changes: dict[str, Any] = {}
        for field in type(request).model_fields.keys() & {"state", "pre_state", "secrets"}:
            name = self.behind(getattr(request, field))
            if folder.clients.has(name) or folder.scratch.has(name):
                changes[field] = name
        if isinstance(request, TrainRequest):
            changes["committed"] = [*request.committed, *map(self.behind, request.committed)]
        return request.model_copy(update=changes)
