"""The searches' scores, kept in a file as they come, so that slow ones can be run apart, and only once."""

import json
import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from search.tasks import FAMILIES


class Score(NamedTuple):
    half: str
    family: str
    task: str
    strategy: str
    slots: int
    budget: int
    seed: int
    regret: float
    regret_if_finished: float | None = None  # only for a search that does not plan for the end
    busy: float | None = None  # the share of the slots' time that went into training, for one that does

    @property
    def key(self):
        return self.task, self.strategy, self.slots, self.budget, self.seed


class Mean(NamedTuple):
    value: float
    error: float  # the standard error over the seeds, with the tasks held fixed
    runs: int


class Results:
    def __init__(self, path):
        self._path = path
        lines = path.read_text().splitlines() if path.exists() else []
        self.scores = {score.key: score for score in (Score(*json.loads(line)) for line in lines)}

    def add(self, score):
        self.scores[score.key] = score
        with self._path.open("a") as file:
            print(json.dumps(score), file=file)

    def mean(self, halves, strategy, budget, slots=8, families=FAMILIES, of="regret"):
        """Each family counts the same, as does each task within it. None unless all of them have scores."""
        values, covered = defaultdict(lambda: defaultdict(list)), set()
        for score in self.scores.values():
            if score.half in halves and (score.strategy, score.budget, score.slots) == (strategy, budget, slots):
                values[score.family][score.task].append(getattr(score, of))
                covered.add((score.half, score.family))
        if any((half, family) not in covered for half in halves for family in families):
            return None
        means = [_over_tasks(list(values[family].values())) for family in families]
        error = math.hypot(*(mean.error for mean in means)) / len(means)
        return Mean(statistics.fmean(mean.value for mean in means), error, sum(mean.runs for mean in means))


def _over_tasks(tasks):
    """Where a task has one seed, the spread between the tasks stands in for that between seeds. It is larger."""
    everything = [value for values in tasks for value in values]
    spreads = [values if len(values) > 1 else everything for values in tasks]
    variances = [statistics.variance(spread) if len(spread) > 1 else math.nan for spread in spreads]
    error = math.sqrt(sum(variance / len(values) for variance, values in zip(variances, tasks, strict=True)))
    return Mean(statistics.fmean(map(statistics.fmean, tasks)), error / len(tasks), len(everything))
