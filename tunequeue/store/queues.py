"""All use of RQ: a queue for each GPU and one for each worker's CPU slots.

RQ only delivers. The attempt record decides, so a job that is lost, doubled or cleaned up changes no trial.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from redis.client import Pipeline
from rq import Queue
from rq.defaults import DEFAULT_WORKER_TTL
from rq.exceptions import InvalidJobOperation
from rq.executions import Execution
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.worker import BaseWorker, WorkerStatus

from tunequeue.model import Attempt, Worker
from tunequeue.store.client import Rider, Store, open_client
from tunequeue.util.text import slug

_A_YEAR = 365 * 24 * 3600  # leases are the worker's business, so RQ should never think a job abandoned


def _names(worker: Worker) -> dict[str | None, str]:
    names: dict[str | None, str] = {card.uuid: f"gpu{slug(card.label)}" for card in worker.cards}
    return {key: f"tunequeue-{worker.id}-{name}" for key, name in (names | {None: "cpu"}).items()}


def _device(attempt: Attempt) -> str | None:
    return attempt.cards[0] if attempt.cards else None


def _queue(store: Store, name: str) -> Queue:
    return Queue(name, connection=store.client, serializer=JSONSerializer)


def _job(store: Store, id: str, queue: str) -> Job:
    """Not fetched: if Redis has lost the job, `keep_books` leaves a part of one, which RQ cannot read."""
    job = Job(id, store.client, JSONSerializer)
    job.origin = queue
    return job


def _queue_of(store: Store, attempt: Attempt, worker: Worker) -> Queue:
    return _queue(store, _names(worker)[_device(attempt)])


def jobs_rider(store: Store, attempts: Sequence[Attempt], workers: Iterable[Worker]) -> Rider:
    """Enqueues a job for each attempt, and wakes its worker."""
    by_id = {worker.id: worker for worker in workers}

    def add(pipeline: Pipeline) -> None:
        for attempt in attempts:
            job = Queue.prepare_data("tunequeue.attempt", [attempt.id], job_id=attempt.id, timeout=-1)
            _queue_of(store, attempt, by_id[attempt.worker]).enqueue_many([job], pipeline=pipeline)
        for worker in {attempt.worker for attempt in attempts}:
            store.wake(f"worker:{worker}", pipeline)

    return Rider(add)


def enqueue(store: Store, attempts: Sequence[Attempt], workers: Iterable[Worker]) -> None:
    _send(store, jobs_rider(store, attempts, workers).add)


def withdraw(store: Store, attempts: Sequence[Attempt], workers: Iterable[Worker]) -> None:
    """Delete the jobs of attempts that were not made after all, and the queues of workers that have left since."""
    by_id = {worker.id: worker for worker in workers}

    def add(pipeline: Pipeline) -> None:
        for attempt in attempts:
            queue = _queue_of(store, attempt, by_id[attempt.worker])
            pipeline.lrem(queue.key, 0, attempt.id)
            pipeline.delete(Job.key_for(attempt.id))
            pipeline.srem(Queue.redis_queues_keys, queue.key)  # a live worker lists its queue again

    _send(store, add)


def _send(store: Store, add: Callable[[Pipeline], object]) -> list[Any]:
    def send() -> list[Any]:
        with store.client.pipeline() as pipeline:
            add(pipeline)
            return pipeline.execute()

    return store.with_retry(send)


def delete_queues(store: Store, worker: Worker) -> None:
    def delete(name: str) -> None:
        queue = _queue(store, name)
        registries = [queue.started_job_registry, queue.failed_job_registry]
        ids = [
            *queue.intermediate_queue.get_job_ids(),
            *(id for r in registries for id in r.get_job_ids(cleanup=False)),
        ]
        for id in ids:
            with contextlib.suppress(InvalidJobOperation):  # a worker that was only frozen may be deleting it too
                _job(store, id, name).delete()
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
        self._taken: dict[str, BaseWorker] = {}
        self._executions: dict[str, Execution] = {}  # of the taken jobs that RQ shows as started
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

    def take(self, attempts: Sequence[Attempt]) -> set[str]:
        """Take jobs from the attempts' queues until their own have come. Returns the ids of those that have."""
        slots = [self._slots[_device(attempt)] for attempt in attempts if attempt.id not in self._taken]
        while slots:
            found = {id.decode(): slot for id, slot in zip(self._dequeue(slots), slots, strict=True) if id}
            self._taken |= found
            missing = (self._slots[_device(attempt)] for attempt in attempts if attempt.id not in self._taken)
            slots = [slot for slot in missing if slot in found.values()]
        return {attempt.id for attempt in attempts if attempt.id in self._taken}

    def _dequeue(self, slots: list[BaseWorker]) -> list[bytes | None]:
        """RQ's own move to the intermediate queue, without its fetch of the job, which holds nothing but the id."""
        queues = [slot.queues[0] for slot in slots]
        return _send(self._store, lambda pipeline: [pipeline.lmove(q.key, q.intermediate_queue_key) for q in queues])

    def taken(self) -> set[str]:
        return set(self._taken)

    def is_behind(self, ended: set[str]) -> bool:
        return bool(ended or self._taken.keys() - self._executions.keys())

    def keep_books(self, ended: set[str]) -> None:
        """Have RQ show the taken jobs as started, and delete those whose attempts have `ended`."""
        started: dict[str, Execution] = {}
        busy = {slot.name for id, slot in self._taken.items() if id not in ended}
        changed = {id: slot for id, slot in self._taken.items() if id in ended or id not in self._executions}

        def add(pipeline: Pipeline) -> None:
            for id, slot in changed.items():
                pipeline.lrem(slot.queues[0].intermediate_queue_key, 0, id)
                if id not in ended:
                    job = _job(self._store, id, slot.name)
                    started[id] = Execution.create(job, _A_YEAR, pipeline, slot.name)
                    job.prepare_for_execution(slot.name, pipeline)
                    continue
                if execution := self._executions.get(id):
                    slot.cleanup_execution(execution.job, pipeline, execution)
                slot.increment_successful_job_count(pipeline)
                pipeline.delete(Job.key_for(id))
            for slot in {slot.name: slot for slot in changed.values()}.values():
                slot.set_state(WorkerStatus.BUSY if slot.name in busy else WorkerStatus.IDLE, pipeline)

        _send(self._store, add)
        for id, execution in started.items():
            self._executions[id] = self._taken[id].executions[execution.id] = execution
        for id in ended:
            del self._taken[id]
            self._executions.pop(id, None)
