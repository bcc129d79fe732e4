"""Binding secure sums to the roster: signed offers, one sum a round, and masked measurements."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from fedpeel.cipher import derived
from fedpeel.client.runtime import ClientRuntime
from fedpeel.deployment.identity import Identity, fingerprint, has_signed
from fedpeel.deployment.roster import Roster
from fedpeel.deployment.site.ledger import Ledger, Record
from fedpeel.errors import InputError, RefusedError
from fedpeel.transport import pooling
from fedpeel.transport.messages import (
    MASK,
    SHARE,
    MeasureRequest,
    Message,
    Offer,
    SecureRequest,
    TrainRequest,
)
from fedpeel.trees import Tensors, Tree, pack
from fedpeel.updates.secure import primitives, protocol
from fedpeel.updates.secure.protocol import FEWEST_CLIENTS, require


@dataclass(frozen=True)
class Peers:
    """A site among the others of its roster, in one run."""

    name: str
    identity: Identity
    roster: Roster
    ledger: Ledger
    run: str

    @classmethod
    def of(cls, name: str, folder: Path, roster: Roster, ledger: Ledger, run: str) -> Self:
        try:
            identity = Identity.read(folder)
        except InputError:
            identity = None
        if identity is None or roster.sites.get(name) != identity.public:
            raise RefusedError(
                "Secure aggregation needs the site's own identity in its roster. The site runs "
                "`fedpeel keys`, the operator enrols its identity.pub, and every site pins the new "
                "roster.",
                code="site.not-in-roster",
            )
        return cls(name, identity, roster, ledger, run)

    def refuse_repeat(self, round: int) -> None:
        if self.ledger.get(self._sum_of(round)) is not None:
            raise RefusedError(
                f"It has already been in the sum of round {round}.", code="privacy.round-repeated"
            )

    def offer(self, request: Message[TrainRequest], keys: torch.Tensor, log_weight: float) -> Offer:
        """Return the site's signed offer to be in this round's sum."""
        unsigned = Offer(
            site=self.name,
            keys=keys.numpy().tobytes().hex(),
            log_weight=log_weight,
            settings=fingerprint(request.header.setup.model_dump(mode="json")),
            model=digest_of(request.payload),
            signature="",
        )
        signature = self.identity.sign(*self._facts(request.header.round, unsigned))
        return unsigned.model_copy(update={"signature": signature})

    def checked(
        self, kind: str, message: Message[SecureRequest], runtime: ClientRuntime
    ) -> tuple[Tree, str]:
        """Verify one step. Return what the protocol is to be told, and a signature for the reply.

        The site records a round as entered before its masked update can leave.
        """
        request, told = message.header, message.payload
        self._verify(request, runtime)
        keys = protocol.as_rows([bytes.fromhex(offer.keys) for offer in request.offers])
        if kind == SHARE:
            require(keys.equal(told["keys"]), "the keys are not those that the sites have signed")
            weights = [offer.log_weight for offer in request.offers]
            return {"keys": keys, "log-weights": torch.tensor(weights, dtype=torch.float64)}, ""
        held = runtime.folder.scratch.load(request.secrets)
        require("everybody" in held and keys.equal(held["everybody"]), "the keys have changed")
        senders = (told if kind == MASK else held)["senders"].tolist()
        view = "senders", [offer.signature for offer in request.offers], senders
        if kind == MASK:
            self.refuse_repeat(request.round)
            self.ledger.add(Record(key=self._sum_of(request.round)))
            return told, self.identity.sign(*view)
        for position in told["came"].tolist():
            site = request.offers[position].site
            signature = request.signatures.get(site, "")
            is_signed = has_signed(self.roster.sites[site], signature, *view)
            require(is_signed, f"{site} has not signed the same list of sites")
        return told, ""

    def masked(self, kind: str, message: Message[MeasureRequest], terms: Tensors) -> Tensors:
        """Return those terms that the pool asks for, under masks that cancel in their sums."""
        pool, round = message.header.pool, message.header.round
        assert pool is not None
        asked = fingerprint([pool.sites, digest_of(message.payload)])
        is_first = self.ledger.first(f"pool {self.run} {round} {kind}", asked) == asked
        require(is_first, "its measurements of this round are in another sum")
        require(self.ledger.get(key := f"pool {pool.nonce}") is None, "it has used these masks")
        self.ledger.add(Record(key=key))
        others = {site for sites in pool.sites.values() for site in sites} - {self.name}
        require(others <= self.roster.sites.keys(), "a site is not in its roster")
        shared = {site: self.identity.shared_with(self.roster.sites[site]) for site in others}
        found = {}
        for name, term in terms.items():
            sites = set(pool.sites.get(pooling.group_of(name), ()))
            if self.name in sites and len(sites) >= FEWEST_CLIENTS:
                purpose = fingerprint(
                    [self.run, round, pool.nonce, sorted(sites), name, list(term.shape)]
                )
                masks = [
                    (derived(shared[site], purpose), 1 if self.name < site else -1)
                    for site in sites - {self.name}
                ]
                found[name] = term.clone(memory_format=torch.contiguous_format)
                primitives.add_masks(found[name].view(-1).numpy(), masks)
        return found

    def _verify(self, request: SecureRequest, runtime: ClientRuntime) -> None:
        offers = {offer.site: offer for offer in request.offers}
        require(self.name in offers, "its own signed keys are missing")
        require(len(offers) == len(request.offers), "a site is listed twice")
        own, variant = offers[self.name], runtime.variant(runtime.profiles[self.name])
        for site, offer in offers.items():
            require(site in self.roster.sites, f"{site} is not in its roster")
            facts = self._facts(request.round, offer)
            is_signed = has_signed(self.roster.sites[site], offer.signature, *facts)
            require(is_signed, f"the keys of {site} lack its signature for this round")
            require(offer.settings == own.settings, f"{site} was sent other settings")
            is_alike = runtime.variant(runtime.profiles[site]) == variant
            require(offer.model == own.model or not is_alike, f"{site} was sent another model")

    def _facts(self, round: int, offer: Offer) -> tuple[object, ...]:
        return "offer", self.run, round, offer.model_dump(exclude={"signature"})

    def _sum_of(self, round: int) -> str:
        return f"sum {self.run} {round}"


def digest_of(payload: Tree) -> str:
    return hashlib.sha256(pack(payload)).hexdigest()
