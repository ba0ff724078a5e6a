"""From the scores to the tables, the targets and the chart."""

import math

from targets import Target, table, verdicts

from search.baselines import BASELINES
from search.tasks import FAMILIES
from search.variants import VARIANTS

BUDGETS = (7, 10, 20, 40)
_PUBLISHED = ("ASHA-CQR", "PriorBand")
_OPTUNAS = [name for name in BASELINES if name not in _PUBLISHED]


def _cell(mean):
    return f"{mean.value:.3f} ± {mean.error:.3f}" if mean else ""


def _table(header, rows):
    """Without the rows that have no scores."""
    return table(header, [[name, *map(_cell, means)] for name, means in rows if any(means)])


def markdown(results, halves):
    def by_budget(name, **how):
        return [results.mean(halves, name, budget, **how) for budget in BUDGETS]

    def by_family(name):
        return [results.mean(halves, name, 20, families=part) for part in (*zip(FAMILIES), FAMILIES)]

    budgets, everyone = [f"{budget} full trials" for budget in BUDGETS], ["Auto", *BASELINES]
    parts = [
        f"Mean regret and its standard error, on the {' and '.join(halves)} tasks, with 8 slots.\n",
        _table(["Strategy", *budgets], [(name, by_budget(name)) for name in everyone]),
        _table(["With its leader finished", *budgets], [(n, by_budget(n, of="regret_if_finished")) for n in BASELINES]),
        _table(["At 20 full trials", *FAMILIES, "Mean"], [(n, by_family(n)) for n in [*VARIANTS, *BASELINES]]),
        _table(["Auto", *budgets], [(f"{n} slots", by_budget("Auto", slots=n)) for n in (4, 8, 16)]),
        _table(
            ["Share of time busy", *budgets],
            [(f"{n} slots", by_budget("Auto", slots=n, of="busy")) for n in (4, 8, 16)],
        ),
        verdicts(targets(results, halves)),
    ]
    return "\n".join(parts)


def targets(results, halves):
    def best(names, budget, **how):
        return min(filter(None, (results.mean(halves, name, budget, **how) for name in names)), default=None)

    def ratio(ours, theirs):
        return ours.value / theirs.value if ours and theirs and theirs.value else None

    def auto(budget, **how):
        return results.mean(halves, "Auto", budget, **how)

    asha, default = best(_OPTUNAS, 20), best(["Optuna's default"], 20)
    found = [
        Target("Budget 20, over the best baseline", ratio(auto(20), asha), "at most", 0.65),
        Target("Budget 10, over the best baseline at 20", ratio(auto(10), asha), "at most", 1),
        Target("Budget 7, over Optuna's default at 20", ratio(auto(7), default), "at most", 1),
        Target("Budget 40, 16 slots over 4", ratio(auto(40, slots=16), auto(40, slots=4)), "at most", 1.25),
        *(Target(f"Budget 20, over {name}", ratio(auto(20), best([name], 20)), "under", 1) for name in _PUBLISHED),
    ]
    for family in FAMILIES:
        for budget in BUDGETS[1:]:
            ours, theirs = auto(budget, families=[family]), best(_OPTUNAS, budget, families=[family])
            lag = ours and theirs and ours.value - theirs.value - math.hypot(ours.error, theirs.error)
            found.append(Target(f"{family} at {budget}: behind its best baseline, less the error", lag, "at most", 0))
    return found


def draw(results, halves, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4.6), layout="constrained")
    titles = {"regret": "The baselines as they are", "regret_if_finished": "With each baseline's leader finished"}
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (of, title) in zip(panels, titles.items(), strict=True):
        for name in [*BASELINES, "Auto"]:
            style = {"color": "black", "linewidth": 2.5} if name == "Auto" else {"linewidth": 1.2}
            means = {b: results.mean(halves, name, b, of="regret" if name == "Auto" else of) for b in BUDGETS}
            if points := [(budget, mean.value, mean.error) for budget, mean in means.items() if mean]:
                axes.errorbar(*zip(*points, strict=True), label=name, marker="o", markersize=4, capsize=2, **style)
        axes.set(title=title, xlabel="Budget, in full trials", xscale="log")
        axes.set_xticks(BUDGETS, BUDGETS)
        axes.set_xticks([], minor=True)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Mean regret of the best completed trial", ylim=(0, None))
    panels[1].legend(frameon=False)
    figure.suptitle(f"Public learning curves: the {' and '.join(halves)} tasks, with 8 slots. Lower is better.")
    figure.savefig(path, dpi=100)
