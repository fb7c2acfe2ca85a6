"""Running a Dask graph on a cluster: one that exists, or local processes."""

from __future__ import annotations

import importlib.metadata
import logging
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import dask
from dask.task_spec import Task, TaskRef
from distributed import Client, KilledWorker, LocalCluster
from distributed.comm.core import CommClosedError

from dpca.engine.executor import Executor, this_machine
from dpca.engine.plan import Machine, Plan
from dpca.errors import ClusterError, listed
from dpca.fs import Location
from dpca.version import __version__

_CONNECT_SECONDS = 10
_WORKER_PROCESS_BYTES = 130 * 10**6
_LOCAL_CONFIG = {
    "distributed.worker.profile.enabled": False,
    # Dask has glibc return every freed buffer at once, and faulting it in again is slow.
    "distributed.nanny.pre-spawn-environ": {
        "MALLOC_TRIM_THRESHOLD_": 128 * 2**20,
        "MALLOC_MMAP_THRESHOLD_": 32 * 2**20,
        "OPENBLAS_NUM_THREADS": 1,
    },
}
_RESUME = "Run the same command again: it resumes."


class Cluster(Executor):
    """This is a cluster that someone else runs, `given` as its address or as a client of it."""

    blocks_per_task = 8  # a task costs the scheduler and a worker several milliseconds
    is_local = False

    def __init__(self, given: str | Client | None, patience: float) -> None:
        super().__init__()
        self._given = given
        self._patience = patience
        self._client: Any = None
        self._summons: Any = None
        self._owned = ExitStack()

    def _connect(self, plan: Plan | None) -> Client:
        if isinstance(self._given, Client):
            return self._given
        self._owned.enter_context(_quiet())
        try:
            client = Client(
                self._given, timeout=min(_CONNECT_SECONDS, self._patience), set_as_default=False
            )
        except Exception as error:  # each transport has its own
            reason = str(error.__cause__ or error).rstrip(".")
            raise ClusterError(
                f"Cannot reach the Dask scheduler at {self._given}: {reason}. "
                "Check the address, that it is running, and Dask's TLS settings."
            ) from None
        self._owned.callback(client.close, timeout=2)
        return client

    def client(self, plan: Plan | None = None) -> Any:
        """Give the client, having connected and checked the cluster the first time."""
        if self._client is None:
            client = self._connect(plan)
            with self._explaining():
                self._summon(client)
                _check_versions(client)
            self._client = client
        return self._client

    def _summon(self, client: Any) -> None:
        """Wait for a worker. An adaptive cluster starts one only when it is given a task.

        Nor does it retire the last worker while that holds a result, so this one is kept.
        """
        self._summons = client.submit(int, pure=False, priority=1)
        next(self._finishing(client, [self._summons])).result()

    def _no_workers(self) -> ClusterError:
        return ClusterError(
            f"The cluster has had no workers for {self._patience:g} seconds. Start some with "
            "`dask worker`, or wait longer with `cluster_timeout`, then run again."
        )

    def _workers(self) -> dict[str, Any]:
        client = self.client()
        while not (found := client.sync(client.scheduler.identity, n_workers=-1)["workers"]):
            self._summon(client)
        return dict(found)

    def machine(self) -> Machine:
        with self._explaining():
            workers = self._workers().values()
        cores = sum(worker["nthreads"] for worker in workers)
        limits = [(w["memory_limit"] or this_machine().memory) // w["nthreads"] for w in workers]
        return Machine(cores, cores * min(limits), is_shared=True)

    def check_sees(self, plan: Plan, what: str, file: Location | None) -> None:
        if file is None:
            return
        with self._explaining():
            seen = _on_workers(self.client(plan), _first_bytes, file)
        expected = _first_bytes(file)
        if blind := [worker for worker, first_bytes in seen.items() if first_bytes != expected]:
            reason = f" ({seen[blind[0]]})" if isinstance(seen[blind[0]], Exception) else ""
            raise ClusterError(
                f"Worker {listed(blind, 3)} does not see the same {what} as this machine, at "
                f"{file}{reason}. Use storage that every worker reaches by the same path or URL, "
                "with credentials."
            )

    def share(self, plan: Plan, value: object) -> Any:
        # A task rather than scattered data, which would be lost with its worker.
        with self._explaining():
            return self.client(plan).submit(_unbox, _Box(value), pure=False)

    def compute(
        self,
        plan: Plan,
        graph: Mapping[Any, Any],
        keys: Sequence[Any],
        weights: Mapping[Any, int],
        advance: Callable[[int], None],
    ) -> list[Any]:
        # Progress comes from tiny followers, as a future of a block would pin its summary.
        graph = dict(graph)
        weighted = list(weights)
        stride = max(1, len(weighted) // 50)
        share_of = {}
        for start in range(0, len(weighted), stride):
            name, index = followed = weighted[start]
            tick = (f"tick-{name}", index)
            graph[tick] = Task(tick, _nothing, TaskRef(followed))
            share_of[tick] = sum(weights[key] for key in weighted[start : start + stride])
        client = self.client(plan)
        with self._explaining():
            futures = client.get(graph, [*keys, *share_of], sync=False)
            try:
                for future in self._finishing(client, futures):
                    if future.status != "finished":
                        _raise_failure(future)
                    advance(share_of.get(future.key, 0))
                return list(client.gather(futures[: len(keys)]))
            except BaseException:
                with suppress(Exception):
                    if client.status == "running":
                        client.cancel(futures)
                raise

    def _finishing(self, client: Any, futures: Sequence[Any]) -> Iterator[Any]:
        """Yield the futures as they finish. Fail if there are no workers for too long."""
        done: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for future in futures:
            future.add_done_callback(done.put)
        staffed = time.monotonic()
        for _ in futures:
            while True:
                with suppress(queue.Empty):
                    yield done.get(timeout=1)
                    staffed = time.monotonic()
                    break
                if client.status != "running":
                    raise OSError("the connection was closed")
                if client.nthreads():
                    staffed = time.monotonic()
                elif time.monotonic() - staffed > self._patience:
                    raise self._no_workers()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn Dask's errors into dpca's."""
        try:
            yield
        except _TaskFailed as failed:
            raise failed.error from None
        except KilledWorker:
            raise ClusterError(
                "Workers died again and again on one block, most likely for want of memory. "
                f"Lower `memory` or give them more. {_RESUME}"
            ) from None
        except (OSError, CancelledError):
            raise ClusterError(
                f"The connection to the Dask scheduler was lost. {_RESUME}"
            ) from None

    def close(self) -> None:
        self._client = self._summons = None
        with suppress(OSError):
            self._owned.close()


class _TaskFailed(Exception):
    """This carries a task's own OSError past the handler for a connection that was lost."""

    def __init__(self, error: OSError) -> None:
        self.error = error


def _raise_failure(future: Any) -> None:
    error = future.exception() if future.status == "error" else None
    if isinstance(error, OSError) and not isinstance(error, CommClosedError):
        raise _TaskFailed(error.with_traceback(future.traceback()))
    future.result()


class Processes(Cluster):
    """This is a cluster of this machine's own, on loopback, for as long as the run lasts."""

    def __init__(self, patience: float) -> None:
        super().__init__(None, patience)

    def machine(self) -> Machine:
        return replace(this_machine(), process_bytes=_WORKER_PROCESS_BYTES)

    def _connect(self, plan: Plan | None) -> Client:
        assert plan is not None
        self._owned.enter_context(_quiet())
        self._owned.enter_context(dask.config.set(_LOCAL_CONFIG))
        cluster = LocalCluster(
            n_workers=plan.workers,
            threads_per_worker=plan.lanes,
            memory_limit=0,
            host="127.0.0.1",
            scheduler_port=0,
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs=logging.CRITICAL,
        )
        self._owned.enter_context(cluster)
        client: Client = self._owned.enter_context(Client(cluster, set_as_default=False))
        return client


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence Dask, which logs a traceback for each fault that it mends or dpca explains."""
    loggers = [logging.getLogger(name) for name in ("distributed", "distributed.client", "tornado")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _on_workers(client: Any, function: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Give each worker's answer or error, but for those that have left meanwhile."""
    answers = client.run(function, *arguments, on_error="return")
    return {worker: answer for worker, answer in answers.items() if not isinstance(answer, OSError)}


def _check_versions(client: Any) -> None:
    """Refuse a cluster on which dpca is missing, or is of another version."""
    # A standard function, since one of dpca's could not even be unpickled where dpca is missing.
    ask = (importlib.metadata.version, "dpca-pipeline")
    found = _on_workers(client, *ask)
    try:
        found["the scheduler"] = client.run_on_scheduler(*ask)
    except ImportError as error:
        found["the scheduler"] = error
    if odd := {host: version for host, version in found.items() if version != __version__}:
        states = [f"{v if isinstance(v, str) else 'missing'} on {host}" for host, v in odd.items()]
        raise ClusterError(
            f"dpca is {__version__} here, but {listed(states, 3)}. Install the same version on "
            "the scheduler and on every worker."
        )


def _first_bytes(file: Location) -> tuple[int, bytes | None] | None:
    entry = file.entry()
    return entry and (entry.size, file.read(0, 4096))


class _Box:
    """This hides a value from Dask, which would search it for futures."""

    def __init__(self, value: object) -> None:
        self.value = value


def _unbox(box: _Box) -> object:
    return box.value


def _nothing(_: object) -> None:
    return None
