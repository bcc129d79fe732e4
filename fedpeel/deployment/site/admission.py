"""The requests, experiments and data that a site refuses before it does any work."""

import json
from pathlib import Path
from typing import Any

from fedpeel.client.context import ClientContext
from fedpeel.config import code, sources
from fedpeel.data import Dataset, DataSettings, Share
from fedpeel.deployment.roster import ROSTER, Roster
from fedpeel.deployment.site import budget, counts, outputs
from fedpeel.deployment.site.policy import ANY, Policy
from fedpeel.errors import InputError, RefusedError
from fedpeel.experiment import Experiment
from fedpeel.strategies import STRATEGIES, Strategy
from fedpeel.strategies.traits import capabilities_of, sends_nothing
from fedpeel.text import listed
from fedpeel.training.noise import PrivacySettings
from fedpeel.transport import flower
from fedpeel.transport.messages import DESCRIBE, KINDS, REGISTER, Request, Setup, TrainRequest

ONLY_MASKED = "The site's policy lets an update leave only masked. Set secure-aggregation=true."


def table_of(setup: Setup) -> dict[str, Any]:
    """Return the whole experiment that a request belongs to, as the server wrote it."""
    return dict(json.loads(setup.planned or setup.experiment))


def strategy_name(table: dict[str, Any]) -> str:
    return str(table["strategy"]["name"]).removeprefix(f"{flower.BUNDLE}/")


def check_request(kind: str, request: Request, policy: Policy) -> None:
    """Refuse a request that no honest server sends, or whose method the policy does not name."""
    if not _is_legitimate(kind, request):
        raise RefusedError(
            "No server of a deployed run sends such a request.", code="site.bad-request"
        )
    if not policy.allows_strategy(name := strategy_name(table_of(request.setup))):
        raise RefusedError(
            f"The site's policy does not allow strategy={name}. It allows "
            f"{listed(policy.strategies, 20) or 'none'}.",
            code="site.forbidden",
        )


def check_experiment(written: dict[str, Any], policy: Policy, context: ClientContext) -> None:
    """Refuse a forbidden experiment when it registers its sites, and not in a later round."""
    table = json.loads(flower.localised(json.dumps(written)))
    for reference in code.references_in(sources.flatten(table | {"data": None}).values()):
        code.load(reference)
    strategy, dp = STRATEGIES.build(table["strategy"]), PrivacySettings.from_table(table["dp"])
    masks = table.get("secure-aggregation") is True
    if policy.dp:
        budget.require_terms(policy.dp, dp, DataSettings.from_table(table["data"]), context.data)
    if not policy.trains:
        return
    if policy.secure_aggregation and not (masks or sends_nothing(strategy)):
        raise RefusedError(ONLY_MASKED, code="site.masks-required")
    outputs.require_allowed(
        outputs.declared(strategy, masks), policy, f"strategy={strategy_name(written)}"
    )
    if masks and getattr(strategy.rule, "weighting", "") in ("loss", "reported"):
        raise RefusedError(
            "Its weight in the secure sum would show a figure of its training data. Set "
            "strategy.rule.weighting=samples.",
            code="site.forbidden",
        )
    if dp.protects("sample") and capabilities_of(strategy).personalises:
        raise RefusedError(
            "The method personalises its model without noise. Choose another.",
            code="site.forbidden",
        )
    if (steps := table.get("local-steps")) and not dp.protects("sample"):
        fewest = 1 if outputs.declares_means(strategy) else steps * table["batch-size"]
        if fewest < policy.min_count:
            raise RefusedError(
                "Under `local-steps`, an update or a class's mean may be of fewer samples than the "
                "site's min-count. Use `epochs`.",
                code="site.min-count",
            )


def check_data(
    context: ClientContext, experiment: Experiment, dataset: Dataset, share: Share, least: int
) -> None:
    """Refuse data with fewer than `least` patients in all, or in any class or domain.

    A name reveals that somebody has it, unless the schema has declared it beforehand.
    """
    split = "train" if context.trains else "test"
    if counts.patients(dataset, share[split]) < least:
        raise RefusedError(
            f"It has fewer {'training' if context.trains else 'labelled'} samples than its "
            f"min-count of {least}.",
            code="site.min-count",
        )
    declared = experiment.data.study.names() if experiment.data.study else set()
    declared |= set(experiment.data.labels)  # labels with a column each are named by the run
    names = counts.rare_names(dataset, least) + counts.rare_labels(dataset, least)
    rare = [name for name in names if name.casefold() not in map(str.casefold, declared)]
    context.withhold(rare, f"have fewer than {least} samples")


def _is_legitimate(kind: str, request: Request) -> bool:
    """Return whether the server of a deployed run could have sent this request."""
    setup = request.setup
    if kind not in KINDS or kind == DESCRIBE or setup.inline:
        return False
    # The server names the hook, so it could otherwise call any of the strategy's methods.
    hook = request.hook if isinstance(request, TrainRequest) else "train"
    if hook != "train" and (hasattr(Strategy, hook) or hook.startswith("_")):
        return False
    if kind == REGISTER:  # what is checked must be what the data is then read with
        whole, part = table_of(setup), json.loads(setup.experiment)
        return all(whole.get(key) == part.get(key) for key in ("data", "dp"))
    # Without an agreement, the client would simulate a run on data that the server names.
    return bool(setup.agreement and not setup.planned)


def pinned_roster(folder: Path | None, policy: Policy) -> Roster:
    """Return the site's roster, or refuse if its policy does not name that very roster."""
    if folder is None or not (folder / ROSTER).exists() or not policy.roster:
        raise RefusedError(
            "The site has not pinned a roster. The operator runs `fedpeel enrol` with all=true and "
            f"sends it {ROSTER}. `fedpeel site check` then shows the line for its policy.",
            code="site.no-roster",
        )
    try:
        roster = Roster.read(folder)
    except InputError as error:
        told = "Its roster cannot be read. The site's log says why."
        raise RefusedError(told, at_site=str(error), code="site.bad-roster") from None
    if policy.roster not in (ANY, roster.fingerprint):
        raise RefusedError(
            "The site's roster is not the one that its policy pins. `fedpeel site check` there "
            "shows the new one's members.",
            code="site.no-roster",
        )
    return roster
