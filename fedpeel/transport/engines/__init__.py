"""The Grids of `fedpeel run`, which execute the ClientApp on Ray's actors or in this process.

Flower's own simulation cannot serve here: its Python entry is deprecated, it never replaces a dead
worker, and it leaves a daemon behind.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from fedpeel.server.plan import Plan
from fedpeel.transport.engines.inline import InlineGrid

if TYPE_CHECKING:
    from fedpeel.transport.engines.pool import Pool

__all__ = ["Engine", "InlineGrid"]


class Engine(ExitStack):
    """Starts Ray when a run first needs it, and keeps it for the runs that follow."""

    def __init__(self, app: ClientApp) -> None:
        super().__init__()
        self._app = app
        self._pool: Pool | None = None
        self._cluster = self.enter_context(ExitStack())

    @contextmanager
    def workers(self, plan: Plan) -> Iterator[Grid]:
        experiment = plan.experiment
        if experiment.engine == "inline":
            yield InlineGrid(self._app)
            return
        from fedpeel.transport.engines import cluster, pool

        if self._pool is None or not self._pool.is_alive():
            self._cluster.close()
            is_alive = self._cluster.enter_context(cluster.connected(experiment.workers or 1))
            self._pool = pool.Pool(self._app, is_alive)
        with self._pool.grid(plan) as grid:
            yield grid
