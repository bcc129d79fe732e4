"""What a site tells the server about itself before a run."""

from fedpeel import accounting
from fedpeel.data import UNLABELLED, Dataset, Share
from fedpeel.deployment.site.budget import Account
from fedpeel.deployment.site.policy import OUTPUTS, Policy
from fedpeel.experiment import Experiment
from fedpeel.transport.population import Registration


def with_noise(
    told: Registration, account: Account, dataset: Dataset, share: Share
) -> Registration:
    """Return the description of a private run, which has only noisy sizes of the data."""
    counts = account.noisy_counts(dataset, share)
    has_groups = bool(account.experiment.data.group) or dataset.has_groups
    groups = counts["train"].get(UNLABELLED, 0) if has_groups else 0
    info = told.info.model_copy(update={"class_counts": counts, "groups": groups})
    return told.model_copy(update={"info": info, "summary": {}, "warnings": 0})


def completed(
    told: Registration, policy: Policy, experiment: Experiment, masks: bool
) -> Registration:
    """Return the description with what the policy withholds, and with the schema's categories."""
    summary, counts = dict(told.summary), told.info.class_counts
    for column in experiment.data.study.declared_columns() if experiment.data.study else ():
        if column.name in summary:
            own = summary[column.name]
            summary[column.name] = own.model_copy(update={"categories": column.categories})
    if experiment.dp.epsilon:
        summary = {name: own.model_copy(update={"levels": {}}) for name, own in summary.items()}
    if not policy.trains:
        counts = counts | {"test": {}, "unseen": counts["test"]}
    withholds = [each for each in OUTPUTS if each not in policy.outputs]
    info = told.info.model_copy(update={"class_counts": counts, "withholds": withholds})
    notes = _notes(policy, experiment, masks)
    return told.model_copy(update={"info": info, "summary": summary, "notes": notes})


def _notes(policy: Policy, experiment: Experiment, masks: bool) -> list[str]:
    """Return what the site withholds or alters, as sentences that follow its name."""
    notes = [] if "scores" in policy.outputs else ["sends no scores."]
    if (epsilon := experiment.dp.epsilon) and experiment.dp.level == "sample":
        size, score = accounting.counts_mechanism(epsilon), accounting.score_mechanism(epsilon)
        return [
            *notes,
            f"adds noise of ±{size.noise:.2g} to its sizes, and of ±{score.noise:.2g} to its "
            "counts of right and wrong answers.",
        ]
    # The server has its own note for a site without analysis, which covers the studies.
    if "analysis" in policy.outputs and policy.trains:
        if "studies" not in policy.outputs:
            notes.append("sends no studies.")
        elif policy.min_count > 1 and not masks:
            notes.append("sends studies only under secure-aggregation=true.")
    if policy.min_count > 1:
        notes.append(f"rounds its counts, and so its scores, to multiples of {policy.min_count}.")
    return notes
