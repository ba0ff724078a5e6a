"""The records that a pool shares through Redis. Times are seconds on the pool's clock."""

from typing import Literal

import msgspec

from tunequeue.schedulers.pbt.decisions import PBT, Member

GpuRequest = float | Literal["auto"]


class Record(msgspec.Struct, omit_defaults=True):
    """Defaults are left out of the JSON, since Lua cannot tell an empty list from an empty table."""


class Process(Record):
    machine: str
    pid: int
    birth: str
    user: int


class Folder(Record):
    """A submitter's `.tunequeue/`. A host sees the same folder if it finds the same token in it."""

    path: str
    token: str


class Location(Record):
    """Where a large thing lies: a name in Redis, a path within a folder, or an fsspec URL."""

    place: Literal["redis", "folder", "url"]
    path: str
    folder: Folder | None = None


class Checkpoint(Record):
    location: Location
    kind: Literal["object", "file", "folder"]
    step: int = -1  # the last step reported before the save
    spent: float = 0  # seconds of work that it holds
    state: str = ""  # these three are set when the trial finishes
    values: list[str] = []  # as text, because JSON has no infinity
    infeasible: bool = False


class Need(Record):
    """What an interrupted trial has learnt about where it must go on."""

    alone: bool = False
    more_than_mib: int = 0
    folder: bool = False


class History(Record):
    """How often a trial has been interrupted in each of the ways that have a limit."""

    crashes: int = 0
    losses: int = 0
    overflows: int = 0


class RunRecord(Record, kw_only=True):
    id: str
    study: int
    study_name: str
    python: str
    code: str
    seed: str
    package: Location
    caller: Process
    attached: bool = False  # an `optimize` call: it ends with its caller
    gated: bool = False  # no trial starts until the caller's callbacks have seen the finished ones
    owner: str = ""  # only the worker that the script brought may serve it
    folder: Folder | None = None

    n_trials: int | None = None
    total_trials: int | None = None
    n_jobs: int | None = None
    timeout: float | None = None
    maximize: bool = False
    target: str = ""  # this and `best` as text, since Lua would round them
    patience: int | None = None
    scheduler: PBT | None = None
    gpus: GpuRequest | None = None
    gpu_memory_mib: int = 0
    processes: int = 1
    cpus: int | None = None
    where: dict[str, str] = {}
    priority: int = 0
    max_failures: int = 5
    trial_timeout: float | None = None
    stall_timeout: float | None = None
    reuse_process: bool = False
    collect_garbage: bool = False
    env: dict[str, str] = {}
    artifacts: str = ""
    keep_checkpoints: int | None = None  # the study keeps the last number given

    paused: Literal["", "user", "failures"] = ""
    closed: Literal["", "timeout", "asked", "target", "patience", "exhausted", "failed", "stopped", "interrupted"] = ""
    abandoned: bool = False  # interrupted because its caller seemed to be gone
    ended: bool = False
    attempts: int = 0
    finished: int = 0
    acknowledged: int = 0
    study_finished: int = 0
    waiting: dict[int, Need] = {}  # its interrupted trials, by number
    best: str = ""  # the study's, kept up only for `target` and `patience`
    members: dict[int, Member] = {}
    meetings: int = 0
    served: float = 0  # when it last got a slot
    hold_until: float = 0  # its sampler has nothing new until a running trial has gone further
    caller_until: float = 0
    deadline: float | None = None  # on Redis's real clock, as an outage counts towards `timeout`
    unshared: bool = False  # some worker cannot see `folder`
    gpu_peaks_mib: list[int] = []
    ram_peaks_mib: list[int] = []
    crowd_limit: int | None = None  # trials on one card, lowered by running out of memory
    notes: dict[str, str] = {}


class Rank(Record):
    """An attempt's place in its gang."""

    gang: str  # the id of rank 0's attempt, which owns the trial
    index: int
    local: int
    local_size: int
    node: int
    nodes: int
    visible: list[str] = []  # the gang's cards on this host, which must see each other


class Attempt(Record, kw_only=True):
    id: str
    run: str
    worker: str
    cards: list[str] = []  # UUIDs; none for a CPU slot
    share: float = 1  # of each card
    threads: int = 1
    need: Need = msgspec.field(default_factory=Need)
    number: int | None = None  # set once it has a trial
    started: float = 0
    saves: bool = False  # its trial has a checkpoint
    preempt: bool = False  # give up the slot at the next save
    kill_at: float | None = None
    stopped: bool = False
    revoked: Literal["", "lost", "left", "finished"] = ""  # why it may no longer write
    rank: Rank | None = None
    ends_at: float | None = None  # another rank has ended

    @property
    def index(self) -> int:
        return self.rank.index if self.rank else 0

    @property
    def visible(self) -> list[str]:
        return self.rank.visible if self.rank else self.cards

    @property
    def orphaned(self) -> bool:
        """Its worker is gone, so someone else must finish it."""
        return self.revoked in ("lost", "left")


class Card(Record, kw_only=True):
    """A GPU or a MIG device, as its worker last saw it."""

    uuid: str
    label: str  # its index in nvidia-smi
    model: str = ""
    memory_mib: int = 0
    used_mib: int | None = None
    foreign_mib: int = 0
    utilization: int | None = None
    exclusive: bool = False
    mig: bool = False
    fault: str = ""
    neighbour: str = ""
    away: bool = False  # another pool on the host has its turn
    room_for: int = 1  # trials that it can take before it is saturated


class Usage(Record):
    gpu_mib: int = 0  # peaks so far
    ram_mib: int = 0
    warm: bool = False  # far enough into training for its peaks to mean something
    doing: str = ""  # what it waits for, if it is not training
    holds_run: bool = False


class Decline(Record):
    reason: str
    hopeless: bool = False  # the run's own fault: waiting will not help
    error: bytes = b""
    traceback: str = ""


class Worker(Record, kw_only=True):
    id: str
    name: str
    host: str
    process: Process
    python: str
    versions: dict[str, str] = {}
    cores: int
    cpu_slots: int
    lost_after: float = 30
    owner: str = ""
    elastic: bool = False  # `n_jobs` may raise its CPU slots
    labels: dict[str, str] = {}
    cards: list[Card] = []
    max_trials_per_gpu: int | None = None
    use_active_gpu: bool = False
    ram_free_mib: int = 0
    problem: str = ""  # why it has no GPUs, where it should have some
    leaving: bool = False
    declined: dict[str, Decline] = {}
    unseen_folders: list[str] = []  # runs whose folder it cannot see
    usage: dict[str, Usage] = {}


class PoolSnapshot(Record, kw_only=True):
    """Everything that is going on, at one instant."""

    now: float = 0
    real_time: float = 0
    size: int = 0  # its workers, also where they are not listed
    workers: list[Worker] = []
    runs: list[RunRecord] = []
    attempts: list[Attempt] = []
    expired: list[str] = []  # workers whose lease has run out
    drained: list[str] = []  # NAME or NAME:GPU
