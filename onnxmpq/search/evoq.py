"""EvoQ: an evolutionary search that sensitivity seeds and guides, with real forward passes on the best few.

A genome is a choice. Fitness is the objective plus a penalty for each limit that it overruns. Sensitivity enters
through each option's regret: how much worse it is than its unit's best, once resources are priced at the rate that
just fills the budget. The first population and the mutations both favour options of low regret.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.search.moves import Repair, best_per_unit, marginal_costs
from onnxmpq.search.problem import Evaluate, Limits, Problem, overrun, pareto_front

Score = Callable[[Mapping[str, Array]], Array]  # from the totals of some genomes; less is better
PENALTY = 1e3  # × the typical score, per share of a limit overrun: 0.1% over costs a whole score
BLIND_SHARE = 0.2  # of the mutations ignore regret, so that no option is out of reach
RATES = np.geomspace(1e-8, 1e4, 400)  # prices of the resources, 7% apart, from next to free to all that counts


@dataclass(frozen=True)
class Settings:
    population: int = 64  # with the generations, some 4,000 genomes in all
    generations: int = 120
    mutations: float = 2.5  # per child, on average: over two, as one unit's gain is paid for by another
    seeded: bool = True
    real_every: int = 30  # generations; real passes are what takes the time
    real_count: int = 3


@dataclass(frozen=True, eq=False)
class Evolution:
    best: Array | None  # None if no genome was inside the limits
    front: Array  # the genomes that no other beats on both error and `axis`
    history: list[tuple[int, float]]  # per generation: the genomes scored so far, and the best score inside the limits


def evolve(
    problem: Problem,
    objective: str,
    limits: Limits,
    rng: np.random.Generator,
    *,
    settings: Settings = Settings(),
    seeds: Array | None = None,
    evaluate: Evaluate | None = None,
    score: Score | None = None,
) -> Evolution:
    """`score`, if given, replaces the objective in the fitness; the objective then only guides the moves."""
    marginal, size, units = marginal_costs(problem), settings.population, len(problem.first)
    repair = Repair(problem, marginal[objective], limits)
    greedy, regret = _regrets(problem, marginal[objective], repair)
    axis = next(name for name in (objective, *limits, "bytes") if name != "error")
    real: dict[bytes, tuple[float, float]] = {}  # a genome's summed price, and its real error

    def mutated(genomes: Array, count: float) -> Array:
        drawn = best_per_unit(problem, regret - rng.gumbel(size=(len(genomes), len(regret))))
        blind = problem.first + rng.integers(problem.counts, size=genomes.shape)
        mutates, is_blind = rng.random(genomes.shape) < count / units, rng.random(genomes.shape) < BLIND_SHARE
        return np.where(mutates, np.where(is_blind, blind, drawn), genomes)

    def ranked(genomes: Array) -> tuple[Array, Array, Array]:
        """Best first, without repeats; with their scores, and whether each is inside the limits."""
        genomes = np.unique(genomes, axis=0)
        totals = problem.totals(genomes)
        excess = overrun(totals, limits)
        if real:  # real errors, on the scale of the prices
            prices, errors = np.sum(list(real.values()), axis=0)
            measured = np.array([real.get(genome.tobytes(), (0, np.nan))[1] for genome in genomes])
            known = measured * prices / max(errors, 1e-30)
            totals["error"] = np.where(np.isnan(known), totals["error"], known)
        scores = score(totals) if score else totals[objective]
        order = np.lexsort((totals["error"], scores + PENALTY * (np.abs(scores).mean() + 1e-30) * excess))
        return genomes[order], scores[order], excess[order] == 0

    if settings.seeded:
        starts = np.concatenate([greedy[None], *([] if seeds is None else [seeds])])
        genomes = np.concatenate([starts, mutated(np.tile(greedy, (max(size - len(starts), 0), 1)), units / 4)])
    else:
        genomes = problem.first + rng.integers(problem.counts, size=(size, units))
    born, genomes, front = repair(genomes), genomes[:0], genomes[:0]
    history, scored = [], 0
    for generation in range(1, settings.generations + 1):
        scored += len(born)
        front = np.concatenate([front, born])
        totals = problem.totals(front)
        front = front[pareto_front(totals["error"], totals[axis])]
        genomes, scores, inside = ranked(np.concatenate([genomes[: size // 2], born]))
        if evaluate and (generation % settings.real_every == 0 or generation == settings.generations):
            for genome in genomes[inside][: settings.real_count]:
                if genome.tobytes() not in real:
                    real[genome.tobytes()] = float(problem.totals(genome)["error"]), evaluate(genome)
            genomes, scores, inside = ranked(genomes)
        history.append((scored, float(scores[inside].min(initial=np.inf))))
        # Each parent is the better of two from the upper half. A child is one's head and the other's tail.
        first, second = rng.integers(min(size // 2, len(genomes)), size=(2, 2, size // 2)).min(axis=1)
        heads = np.arange(units) < rng.integers(units + 1, size=(size // 2, 1))
        born = repair(mutated(np.where(heads, genomes[first], genomes[second]), settings.mutations))

    finalists = [genome for genome in genomes[inside] if not real or genome.tobytes() in real] or list(genomes[inside])
    return Evolution(next(iter(finalists), None), front, history)


def _regrets(problem: Problem, value: Array, repair: Repair) -> tuple[Array, Array]:
    """The greedy choice at the lowest rate that keeps it inside the limits, and each option's regret at that rate."""
    resources = sum(repair.shares.values(), np.zeros_like(value))
    scale = np.abs(value[best_per_unit(problem, value)]).sum() + np.abs(value).mean() + 1e-30
    priced = value + (scale * RATES)[:, None] * resources
    choices = best_per_unit(problem, priced)
    index = int(np.argmin(overrun(problem.totals(choices), repair.limits)))
    regret = priced[index] - priced[index][choices[index]][problem.unit]
    typical = np.minimum.reduceat(np.where(regret > 0, regret, np.inf), problem.first)
    return choices[index], regret / np.where(np.isfinite(typical), typical, 1)[problem.unit] / 2
