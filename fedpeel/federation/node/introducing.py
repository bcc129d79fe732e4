"""A site's first answer: what the server has to know of data that it never opens."""

import sys

from fedpeel.data.leaks import leaks
from fedpeel.data.shares import whole_share
from fedpeel.federation.node.describing import holding
from fedpeel.federation.node.premises import Premises
from fedpeel.federation.protocol import Introduction, Letter, Reply, Request


def introduce(letter: Letter[Request]) -> Letter[Reply]:
    premises = Premises.of(letter.premises)
    experiment, name = premises.experiment(letter.header.setup), premises.name
    dataset = premises.load_data(experiment)
    share = whole_share(dataset, experiment.data, experiment.partition_seed, name)
    warnings = dataset.notes + leaks(dataset, {name: share})
    for warning in warnings:
        print(f"warning: {warning}", file=sys.stderr)
    own = holding(name, share, dataset)
    introduction = Introduction(
        holding=own if dataset.has_domains else own.model_copy(update={"domain": name}),
        dataset=dataset.digest,
        classes=dataset.classes,
        domains=premises.domains(dataset),
        preparation=dataset.layout or dataset.preparation,
        summary=dataset.summary(share["train"]),
        analysis=premises.analysis,
        warnings=len(warnings),
    )
    return Letter(Reply(introduction=introduction))
