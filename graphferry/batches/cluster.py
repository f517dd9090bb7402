"""Computing parts on Dask. Rows and results travel over its connections, so workers need no files."""

from __future__ import annotations

import logging
import pickle
import uuid
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any

import distributed
from distributed.utils import silence_logging_cmgr

from graphferry.batches.work import Compute, Finished, Part, Work
from graphferry.errors import GraphFerryError, InternalError

_PARTS_PER_THREAD = 2
"""One that runs, and one that is on its way."""
_CONNECT_SECONDS = 10
_LOOPBACK = "127.0.0.1"


class _Installed(distributed.WorkerPlugin):
    """Dask sends a plugin to each worker once, also to one that joins or restarts later."""

    def __init__(self, work: Work) -> None:
        # As bytes, so that the scheduler has no need to build the model.
        self._pickled = pickle.dumps(work, protocol=5)
        # A model that follows the defaults is to follow this machine's, not the worker's.
        self._limits = work.model.limits

    def setup(self, worker: Any) -> None:
        with self._limits.applied():
            self.work: Work = pickle.loads(self._pickled)
        del self._pickled


def _on_worker(plugin: str, part: Part) -> Finished | GraphFerryError:
    try:
        return distributed.get_worker().plugins[plugin].work(part)
    except GraphFerryError as error:
        # If it were raised here, Dask would log it with a traceback and the part's data.
        return error


def local_cluster(workers: int) -> Any:
    """Worker processes that nothing outside this machine can reach."""
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host=_LOOPBACK,
        # The scheduler serves HTTP even with no dashboard, by default on every interface.
        dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
        # Ctrl-C reaches the workers too, but it is for this process to stop them in good order.
        preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
        silence_logs=logging.CRITICAL,
    )


@contextmanager
def on_cluster(work: Work, scheduler: str | None, workers: int | None) -> Iterator[Compute]:
    with ExitStack() as stack:
        address = stack.enter_context(local_cluster(workers)) if workers else scheduler
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise GraphFerryError(f"cannot reach a Dask scheduler at {address}: {error}") from error
        name = f"graphferry-{uuid.uuid4().hex}"
        stack.callback(_leave, client, name)
        try:
            client.register_plugin(_Installed(work), name=name)
        except InternalError:
            raise
        except (ImportError, GraphFerryError) as error:
            raise GraphFerryError(
                f"the cluster cannot load the model: {error}\n"
                "Its scheduler and workers need the same graphferry as this machine."
            ) from error
        yield partial(_compute, client, name)


def _leave(client: Any, plugin: str) -> None:
    # A cluster that is gone, or never took the plugin, must not bury the error that says so.
    with silence_logging_cmgr(logging.CRITICAL), closing(client), suppress(Exception):
        if client.status == "running":
            client.unregister_worker_plugin(plugin)


def _compute(client: Any, plugin: str, parts: Iterable[Part]) -> Iterator[Finished]:
    parts, running = iter(parts), distributed.as_completed(loop=client.loop)
    try:
        while True:
            room = _PARTS_PER_THREAD * max(sum(client.nthreads().values()), 1) - running.count()
            for part in islice(parts, max(room, 0)):
                # The scheduler keeps the rows, and so can give them to another worker.
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "Sending large graph")
                    running.add(client.submit(_on_worker, plugin, part, pure=False))
            if running.is_empty():
                return
            if isinstance(outcome := next(running).result(), GraphFerryError):
                raise outcome
            yield outcome
    except distributed.KilledWorker as error:
        raise GraphFerryError(
            "one batch ended several workers, perhaps for lack of memory; try a smaller --batch-size"
        ) from error
    except (OSError, CancelledError) as error:
        raise GraphFerryError(
            f"lost the Dask scheduler: {error}\nRun the same command again to resume."
        ) from error
