"""The Grids of `fedpeel run`, which execute the ClientApp on Ray's actors or in this process.

Flower's own simulation cannot serve here: its Python entry is deprecated, it never replaces a dead
worker, and it leaves a daemon behind.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from flwr.serverapp import Grid

from fedpeel.transport.engines.inline import InlineGrid
from fedpeel.transport.engines.interface import EngineApp, Workload

if TYPE_CHECKING:
    from fedpeel.transport.engines.pool import Pool

__all__ = ["Engine", "InlineGrid"]


class Engine(ExitStack):
    """Starts Ray when a run first needs it, and keeps it for the runs that follow."""

    def __init__(self, app: EngineApp) -> None:
        super().__init__()
        self._app = app
        self._pool: Pool | None = None
        self._cluster = self.enter_context(ExitStack())

    @contextmanager
    def workers(self, workload: Workload) -> Iterator[Grid]:
        if workload.inline:
            yield InlineGrid(self._app)
            return
        from fedpeel.transport.engines import cluster, pool

        if self._pool is None or not self._pool.is_alive():
            self._cluster.close()
            is_alive = self._cluster.enter_context(cluster.connected(workload.workers))
            self._pool = pool.Pool(self._app, is_alive)
        with self._pool.grid(workload) as grid:
            yield grid
