"""HAQ (Wang et al., 2019): an agent walks the layers and sets each one's weight and activation widths.

Each episode's policy is clipped to the budget with the target's costs, so that the reward can speak of the objective
alone. Every turn of an episode earns that one reward, less a running mean of the earlier ones.
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from onnxmpq.formats import Array
from onnxmpq.parallel import one_blas_thread
from onnxmpq.search.ddpg import BATCH, Agent
from onnxmpq.search.moves import Repair, best_per_unit, marginal_costs
from onnxmpq.search.problem import Evaluate, Limits, Problem, overrun

EPISODES, WARM_UP = 600, 20  # the second are random, so that the critic has something to learn from
NOISE, NOISE_DECAY = 0.5, 0.99  # the paper's: half the range of actions at first, and almost none by the end
BASELINE_RATE = 0.1  # a reward is set against those of about the last ten episodes
UPDATES = 6  # per episode; they take most of its time
MEMORY = 200  # episodes; older rewards were set against a baseline that has since moved
PENALTY = 10  # in log(objective), for a whole limit overrun: more than any policy gains by it
LAYER_WEIGHT, TIE_BREAK = 1e3, 1e-3  # a layer's weight width outranks all else, and cost only parts equal widths


@dataclass(frozen=True, eq=False)
class Layers:
    """What the agent sees of a problem. Units without weights follow the layer before them."""

    units: Array  # those that are layers
    features: Array  # per layer: input and output channels, kernel, stride, input size, weights, and is depthwise
    bits: Array  # per option: its weight and its activation width


def width(action: float, widths: Array) -> float:
    """The paper's round(b_min − 0.5 + a·(b_max − b_min + 1)), for widths that need not be consecutive."""
    return float(widths[min(int(action * len(widths)), len(widths) - 1)])


@one_blas_thread()
def search(
    problem: Problem,
    objective: str,
    limits: Limits,
    layers: Layers,
    rng: np.random.Generator,
    *,
    episodes: int = EPISODES,
    warm_up: int = WARM_UP,
    evaluate: Evaluate | None = None,
) -> Array | None:
    """The best policy of any episode. With `warm_up` ≥ `episodes`, this is random search."""
    marginal = marginal_costs(problem)
    clip = Repair(problem, marginal[objective], limits)
    states = _observations(layers.features)
    widths = [np.unique(layers.bits[problem.unit == unit, kind]) for unit in layers.units for kind in (0, 1)]
    leader = np.maximum(np.searchsorted(layers.units, problem.unit, side="right") - 1, 0)
    counts = np.column_stack([np.isin(problem.unit, layers.units) * LAYER_WEIGHT, np.ones(len(problem.unit))])
    agent, best, least, baseline = Agent(states.shape[1], rng), None, np.inf, 0.0
    actions, rewards = np.zeros((episodes, len(states))), np.zeros(episodes)

    for episode in range(episodes):
        noise = NOISE * NOISE_DECAY ** max(episode - warm_up, 0)
        for turn, chance in enumerate(rng.random(len(states))):
            states[turn, -1] = actions[episode, turn - 1] if turn else 0
            actions[episode, turn] = chance if episode < warm_up else _truncated(agent.act(states[turn]), noise, chance)
        wanted = np.array([width(*pair) for pair in zip(actions[episode], widths, strict=True)]).reshape(-1, 2)
        distance = (np.abs(layers.bits - wanted[leader]) * counts).sum(axis=1)
        choice = clip(best_per_unit(problem, distance + TIE_BREAK * _rank(marginal[objective]))[None])[0]

        totals = problem.totals(choice)
        excess = float(overrun(totals, limits))
        if evaluate and not excess:
            totals["error"] = np.array(evaluate(choice))
        loss = math.log(max(float(totals[objective]), 1e-30)) + PENALTY * min(float(overrun(totals, limits)), 1)
        if not excess and loss < least:
            best, least = choice, loss
        baseline += (BASELINE_RATE if episode else 1) * (-loss - baseline)
        rewards[episode] = -loss - baseline
        if warm_up <= episode + 1 < episodes:
            remembered = slice(max(episode + 1 - MEMORY, 0), episode + 1)
            _replay(agent, states, actions[remembered], rewards[remembered] / (rewards[remembered].std() + 1e-9))
    return best


def _observations(features: Array) -> Array:
    """The paper's ten numbers for each of a layer's two turns, in [0, 1]. The last is the previous action."""
    table = np.column_stack([np.arange(len(features)), np.log1p(features)])
    table = (table - table.min(axis=0)) / np.maximum(np.ptp(table, axis=0), 1e-9)
    return np.column_stack([np.repeat(table, 2, axis=0), np.tile([1, 0], len(table)), np.zeros(2 * len(table))])


def _replay(agent: Agent, states: Array, actions: Array, rewards: Array) -> None:
    for _ in range(UPDATES):
        episode, turn = agent.rng.integers(actions.shape, size=(BATCH, 2)).T
        now, following = states[turn], states[(turn + 1) % len(states)]
        now[:, -1], following[:, -1] = actions[episode, turn - 1] * (turn > 0), actions[episode, turn]
        agent.learn(now, actions[episode, turn], rewards[episode], following, turn + 1 < len(states))


def _truncated(mean: float, deviation: float, chance: float) -> float:
    """The normal distribution, cut to [0, 1], at this quantile."""
    noise = NormalDist(mean, deviation)
    quantile = noise.cdf(0) + chance * (noise.cdf(1) - noise.cdf(0))
    return min(max(noise.inv_cdf(min(max(quantile, 1e-12), 1 - 1e-12)), 0), 1)


def _rank(values: Array) -> Array:
    return np.argsort(np.argsort(values)) / len(values)
