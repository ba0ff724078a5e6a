"""Which GPUs a worker may use, and who else is on them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from tunequeue.errors import OptionError
from tunequeue.model import Card
from tunequeue.util.text import gib

_DESKTOP_MIB = 1024  # a program that draws and computes, and holds less than this, is part of the desktop
_DRIFT_MIB = 100  # less than any CUDA context: the desktop's memory comes and goes


def _named(entry: str, cards: list[Card]) -> list[Card]:
    is_uuid = entry.upper().startswith(("GPU-", "MIG-"))
    return [card for card in cards if is_uuid and card.uuid.lower().startswith(entry.lower())]


def visible_devices(setting: str | None, cards: list[Card], parents: dict[str, str]) -> list[Card]:
    """The cards that a CUDA_VISIBLE_DEVICES of `setting` leaves, read as CUDA reads it.

    `cards` are in CUDA's order. `parents` gives the UUID of the GPU that each MIG device is part of.
    """
    if setting is None:
        return cards
    gpus = list(dict.fromkeys(parents.get(card.uuid, card.uuid) for card in cards))
    chosen: list[Card] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) : int(entry) + 1]
        else:
            matches = [card.uuid for card in _named(entry, cards)]
            matches = matches or [uuid for uuid in gpus if entry and uuid.lower().startswith(entry.lower())]
        if not matches and entry.startswith("GPU-") and any(card.fault for card in cards):
            continue  # a sick GPU does not tell its UUID, and must not hide those that follow it
        if len(matches) != 1:
            break  # CUDA ignores all that follows an entry it cannot resolve
        for card in cards:
            if matches[0] in (card.uuid, parents.get(card.uuid)) and card not in chosen:
                chosen.append(card)
    return chosen


def chosen_devices(setting: str, cards: list[Card], problem: str = "") -> list[Card]:
    """The cards that `--devices` names, by their index in nvidia-smi or their UUID."""
    chosen: set[str] = set()
    for entry in filter(None, map(str.strip, setting.split(","))):
        by_uuid = _named(entry, cards)
        matches = [card for card in cards if entry in (card.label, card.label.partition(".")[0])]
        may_answer_later = entry.startswith("GPU-") and not by_uuid and any(card.fault for card in cards)
        if not matches and len(by_uuid) != 1 and not may_answer_later:
            choices = ", ".join(f"{card.label} ({card.model})" for card in cards)
            advice = f"Choose from: {choices}." if cards else f"It sees no GPU: {problem or 'leave the flag out'}."
            raise OptionError(f"--devices names GPU {entry!r}, which this worker cannot see. {advice}")
        chosen.update(card.uuid for card in matches or by_uuid)
    return [card for card in cards if card.uuid in chosen]


def gpu_names(cards: list[Card], gpu_ids: str) -> list[str]:
    """The cards as CUDA_VISIBLE_DEVICES is to name them. A MIG device has no index."""
    return [card.label if gpu_ids == "index" and not card.mig else card.uuid for card in cards]


@dataclass
class Reading:
    """What NVML says of a card now. Processes are given with their MiB."""

    used_mib: int | None = None
    utilization: int | None = None
    compute: dict[int, int] = field(default_factory=dict)
    graphics: dict[int, int] = field(default_factory=dict)
    exclusive: bool = False
    fault: str = ""
    has_mps_clients: bool = False
    under_windows: bool = False  # WSL2 counts the memory of Windows' programs, and lists none of them


class ForeignUse(NamedTuple):
    """Who is on a card besides our trials."""

    foreign_pids: frozenset[int] = frozenset()
    neighbour: str = ""  # who is computing on it
    foreign_mib: int = 0  # all memory that is not ours, the desktop's too


def bare_contexts(reading: Reading, foreign_pids: Collection[int], most: int) -> list[int]:
    """Where ids do not match, the processes that may be `most` idle ones of ours that have started CUDA."""
    small = [pid for pid in foreign_pids if reading.compute[pid] < _DESKTOP_MIB and pid not in reading.graphics]
    return sorted(small, key=reading.compute.__getitem__)[:most]


def held_mib(reading: Reading, others: ForeignUse, pids: Collection[int], trials: int, ids_match: bool) -> int:
    """What one of our `trials` on a card holds. Where NVML does not say, an even part of all that is ours."""
    listed = [reading.compute[pid] for pid in pids if pid in reading.compute]
    if ids_match and (any(listed) or not listed):
        return sum(listed)
    ours = (reading.used_mib or 0) - others.foreign_mib
    return ours // trials if ours > _DRIFT_MIB else 0


def foreign_use(
    reading: Reading,
    card_mib: int,
    before: ForeignUse,
    *,
    ours: Collection[int],
    harmless: Collection[int],
    ids_match: bool,
) -> ForeignUse:
    """`ours` are the processes of our trials on the card; `harmless`, MPS servers, fork servers and waiting scripts.

    `ids_match` is whether NVML has ever listed a process of ours. In a container it lists none, or lists
    them under the host's ids, and then a newcomer may be our own trial.
    """
    desktop = {pid for pid in reading.graphics if reading.compute.get(pid, 0) < _DESKTOP_MIB}
    quiet_mib = sum({**reading.graphics, **reading.compute}.get(pid, 0) for pid in desktop.union(harmless))
    unknown = set(reading.compute).difference(ours, harmless, desktop)
    newcomers = unknown - before.foreign_pids
    if ours and not ids_match and len(newcomers) <= len(ours):
        unknown -= newcomers
    elif ours and not ids_match:
        return before._replace(neighbour="a process outside this container")
    if unknown:
        mib = sum(reading.compute[pid] for pid in unknown)
        pids = ", ".join(map(str, sorted(unknown)[:3])) + (" and others" if len(unknown) > 3 else "")
        return ForeignUse(frozenset(unknown), f"pid {pids} ({gib(mib)})", mib + quiet_mib)
    if ours and not reading.compute:
        return before  # its memory is ours or theirs, and nothing tells which
    if ours or reading.used_mib is None:
        return ForeignUse(foreign_mib=quiet_mib)
    hidden = reading.used_mib - quiet_mib
    if hidden > max(_DESKTOP_MIB, card_mib / 20) and not (reading.compute or reading.under_windows):
        return ForeignUse(neighbour=f"a process that is hidden from here ({gib(hidden)})", foreign_mib=reading.used_mib)
    return ForeignUse(foreign_mib=reading.used_mib)
