"""A plain SuperNode as a site. It runs whatever is submitted, but its replies pass the gate."""

from dataclasses import replace
from pathlib import Path

from fedpeel.client.context import ClientContext
from fedpeel.client.failures import failure_of
from fedpeel.deployment.site import admission, gate, outputs
from fedpeel.deployment.site.enforcement import Enforcement
from fedpeel.deployment.site.ledger import Ledger
from fedpeel.deployment.site.policy import Policy
from fedpeel.errors import InputError, RefusedError
from fedpeel.transport.messages import Message, Reply, Request


def answer(kind: str, request: Message[Request]) -> Message[Reply]:
    """Return the reply to a request that has come with a site's --node-config."""
    bare: set[str] = set()
    try:
        context = _context(request)
        folder = Path(context.folder).expanduser() if context.folder else None
        policy = Policy.read(folder / "policy.toml") if folder else Policy()
        policy = policy if context.analysis else policy.without_analysis()
        policy = policy if context.trains else policy.model_copy(update={"trains": False})
        bare = {"errors"}.intersection(policy.outputs)
        config = {
            **request.node_config,
            "analysis": "analysis" in policy.outputs,
            "names": (*context.names, *policy.names),
            "trains": policy.trains,
        }
        admission.check_request(kind, request.header, policy)
        ledger = Ledger(Path(context.state).expanduser() / ".site")
        enforcement = Enforcement(
            kind, replace(request, node_config=config), policy, ledger, folder
        )
        reply, bare = enforcement.answer(), enforcement.bare()
    except Exception as error:
        reply = Message(
            Reply(failure=failure_of(error), site=str(request.node_config.get("name", "")))
        )
    outputs.print_what_stays(reply)
    return gate.passed(kind, reply, bare)


def _context(request: Message[Request]) -> ClientContext:
    try:
        return ClientContext.of(request.node_config)
    except InputError as error:
        # It names only keys of the --node-config, so the server may read it.
        raise RefusedError(str(error), code=error.code) from None
