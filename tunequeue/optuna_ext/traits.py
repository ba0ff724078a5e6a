"""What each sampler and pruner needs of a pool. With private.py, this holds all our use of Optuna's private names.

A wrapper has the traits of what it wraps. A subclass has its base's, but for those that rest on a method that it
overrides. One that is not listed is taken to need every lock.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from optuna import pruners, samplers

from tunequeue.optuna_ext.curve_sampler.sampler import CurveSampler

T = TypeVar("T")


class SamplerTraits(NamedTuple):
    locks_hooks: bool = True  # it changes, or reads other trials, when a trial begins or ends
    enumerator: samplers.GridSampler | samplers.BruteForceSampler | None = None  # it can run out of points
    fixed: frozenset[str] = frozenset()  # parameters that never reach the enumerator
    needs_finished_trial: bool = False  # until then it guesses the search space, and starts over for each guess
    imports: tuple[str, ...] = ()  # at its first draw, which each trial of a first wave would make under its lock


class PrunerTraits(NamedTuple):
    may_change: bool = True
    completions_awaited: int = 0  # it prunes nothing until this many trials have completed


def _partial(sampler: Any) -> SamplerTraits:
    inner = of_sampler(sampler._base_sampler)
    return inner._replace(fixed=inner.fixed.union(sampler._fixed_params))


_GP_IMPORTS = ("torch", "scipy.optimize", "scipy.stats.qmc", "optuna._gp.optim_mixed", "optuna._gp.acqf")
_SAMPLERS: dict[type, Callable[[Any], SamplerTraits]] = {
    samplers.RandomSampler: lambda s: SamplerTraits(locks_hooks=False),
    samplers.TPESampler: lambda s: SamplerTraits(locks_hooks=False),
    CurveSampler: lambda s: SamplerTraits(locks_hooks=False),
    samplers.GPSampler: lambda s: SamplerTraits(of_sampler(s._independent_sampler).locks_hooks, imports=_GP_IMPORTS),
    samplers.QMCSampler: lambda s: SamplerTraits(needs_finished_trial=True, imports=("scipy.stats.qmc",)),
    samplers.GridSampler: lambda s: SamplerTraits(enumerator=s),
    samplers.BruteForceSampler: lambda s: SamplerTraits(enumerator=s),
    samplers.PartialFixedSampler: _partial,
    object: lambda s: SamplerTraits(),
}
_PRUNERS: dict[type, Callable[[Any], PrunerTraits]] = {
    pruners.NopPruner: lambda p: PrunerTraits(False),
    pruners.ThresholdPruner: lambda p: PrunerTraits(False),
    pruners.WilcoxonPruner: lambda p: PrunerTraits(False),
    pruners.PercentilePruner: lambda p: PrunerTraits(False, max(p._n_startup_trials, 1)),  # and the median's
    pruners.SuccessiveHalvingPruner: lambda p: PrunerTraits(False, int(p._min_resource is None)),
    # It changes only until it has laid out its brackets.
    pruners.HyperbandPruner: lambda p: PrunerTraits(not p._pruners, int(p._max_resource == "auto")),
    pruners.PatientPruner: lambda p: of_pruner(p._wrapped_pruner or pruners.NopPruner()),
    object: lambda p: PrunerTraits(),
}


def _look_up(table: Mapping[type, Callable[[Any], T]], value: object, *methods: str) -> tuple[T, bool]:
    """The traits of its nearest listed class, and whether it overrides any of that one's `methods`."""
    known = next(kind for kind in type(value).__mro__ if kind in table)
    return table[known](value), any(
        getattr(type(value), name, None) is not getattr(known, name, None) for name in methods
    )


def of_sampler(sampler: object) -> SamplerTraits:
    traits, overrides = _look_up(_SAMPLERS, sampler, "before_trial", "after_trial")
    return traits._replace(locks_hooks=True) if overrides else traits


def of_pruner(pruner: object) -> PrunerTraits:
    traits, overrides = _look_up(_PRUNERS, pruner, "prune")
    return traits._replace(may_change=True) if overrides else traits
