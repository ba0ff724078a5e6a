"""All use of RQ: a queue for each GPU and one for each worker's CPU slots.

RQ only delivers. The attempt record decides, so a job that is lost, doubled or cleaned up changes no trial.
"""

import contextlib
import os
from collections.abc import Iterable

from rq import Queue
from rq.defaults import DEFAULT_WORKER_TTL
from rq.exceptions import InvalidJobOperation
from rq.executions import Execution
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from tunequeue.model import Attempt, Worker
from tunequeue.store.client import Store, open_client
from tunequeue.util.text import slug

_A_YEAR = 365 * 24 * 3600  # leases are the worker's business, so RQ should never think a job abandoned


def _names(worker: Worker) -> dict[str | None, str]:
    names: dict[str | None, str] = {card.uuid: f"gpu{slug(card.label)}" for card in worker.cards}
    return {key: f"tunequeue-{worker.id}-{name}" for key, name in (names | {None: "cpu"}).items()}


def _device(attempt: Attempt) -> str | None:
    return attempt.cards[0] if attempt.cards else None


def _queue(store: Store, name: str) -> Queue:
    return Queue(name, connection=store.client, serializer=JSONSerializer)


def enqueue(store: Store, attempts: Iterable[Attempt], workers: Iterable[Worker]) -> None:
    by_id = {worker.id: worker for worker in workers}

    def send() -> None:
        with store.client.pipeline() as pipeline:
            for attempt in attempts:
                queue = _queue(store, _names(by_id[attempt.worker])[_device(attempt)])
                job = Queue.prepare_data("tunequeue.attempt", [attempt.id], job_id=attempt.id, timeout=-1)
                queue.enqueue_many([job], pipeline=pipeline)
                store.wake(f"worker:{attempt.worker}", pipeline)
            pipeline.execute()

    store.with_retry(send)


def delete_queues(store: Store, worker: Worker) -> None:
    def delete(name: str) -> None:
        queue = _queue(store, name)
        registries = [queue.started_job_registry, queue.failed_job_registry]
        ids = [
            *queue.intermediate_queue.get_job_ids(),
            *(id for r in registries for id in r.get_job_ids(cleanup=False)),
        ]
        for job in Job.fetch_many(ids, store.client, JSONSerializer):
            if job:
                with contextlib.suppress(InvalidJobOperation):  # a worker that was only frozen may be deleting it too
                    job.delete()
        queue.delete()
        slot = BaseWorker.redis_worker_namespace_prefix + name
        store.client.srem(BaseWorker.redis_workers_keys, slot)
        keys = [queue.intermediate_queue_key, slot, f"{slot}:executions", f"rq:workers:{name}"]
        store.client.delete(*keys, *(registry.key for registry in registries))

    for name in _names(worker).values():
        store.with_retry(lambda name=name: delete(name))  # type: ignore[misc]


class Consumer:
    """A worker's end of its queues. Each has an RQ worker, driven from outside, so that `rq info` is right."""

    def __init__(self, store: Store, worker: Worker) -> None:
        self._store = store
        self._client = open_client(store.url)  # of its own, because RQ rewrites a client's socket timeout
        self._slots: dict[str | None, BaseWorker] = {}
        self._taken: dict[str, tuple[BaseWorker, Execution]] = {}
        self.follow(worker)

    def follow(self, worker: Worker) -> None:
        """Have a queue for each of the worker's cards as they are now."""
        slots, by_name = {}, {slot.name: slot for slot in self._slots.values()}
        for device, name in _names(worker).items():
            slot = slots[device] = by_name.get(name) or BaseWorker(
                [_queue(self._store, name)], name, connection=self._client, prepare_for_work=False
            )
            slot.connection, slot.hostname, slot.pid = self._store.client, worker.host, os.getpid()
        self._slots = slots

    def announce(self) -> None:
        """Register with RQ, or stay registered. To be called more often than RQ forgets a worker."""

        def send() -> None:
            for slot in self._slots.values():
                if not slot.connection.hexists(slot.key, "birth"):
                    slot.connection.delete(slot.key)
                    slot.register_birth()  # type: ignore[no-untyped-call]
                slot.connection.sadd(Queue.redis_queues_keys, *slot.queue_keys())
                slot.set_state(WorkerStatus.BUSY if slot.executions else WorkerStatus.IDLE)
                slot.heartbeat(DEFAULT_WORKER_TTL)

        self._store.with_retry(send)

    def has_arrived(self, attempt: Attempt) -> bool:
        """Take jobs from the attempt's queue until its own has come."""
        return self._store.with_retry(lambda: self._take_until(self._slots[_device(attempt)], attempt.id))

    def _take_until(self, slot: BaseWorker, job_id: str) -> bool:
        queue = slot.queues[0]
        while job_id not in self._taken:
            found = Queue.dequeue_any([queue], None, connection=queue.connection, serializer=JSONSerializer)
            if found is None:
                return False
            job = found[0]
            with queue.connection.pipeline() as pipeline:
                pipeline.lrem(queue.intermediate_queue_key, 0, job.id)
                if job.id not in self._taken:
                    execution = Execution.create(job, _A_YEAR, pipeline, slot.name)
                    job.prepare_for_execution(slot.name, pipeline)
                    slot.set_state(WorkerStatus.BUSY, pipeline)
                    slot.executions[execution.id] = execution
                    self._taken[job.id] = slot, execution
                pipeline.execute()
        return True

    def taken(self) -> set[str]:
        return set(self._taken)

    def clear(self, job_ids: Iterable[str]) -> None:
        """Delete the jobs of attempts that have ended."""

        def send() -> None:
            with self._store.client.pipeline() as pipeline:
                for job_id in job_ids:
                    slot, execution = self._taken[job_id]
                    slot.cleanup_execution(execution.job, pipeline, execution)
                    slot.set_state(WorkerStatus.BUSY if slot.executions else WorkerStatus.IDLE, pipeline)
                    slot.increment_successful_job_count(pipeline)
                    pipeline.delete(execution.job.key)
                pipeline.execute()

        self._store.with_retry(send)
        for job_id in job_ids:
            del self._taken[job_id]
