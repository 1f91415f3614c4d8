import itertools

import numpy as np
import pytest
from scipy.optimize import isotonic_regression

from onnxmpq.search import haq
from onnxmpq.search.ddpg import Agent, Network
from onnxmpq.search.evoq import Settings, evolve
from onnxmpq.search.ilp import solve
from onnxmpq.search.index import Index, never_rising
from onnxmpq.search.problem import Charge, Problem, overrun

QUANTITIES = ("error", "bytes", "latency_ms")


def random_problem(rng, units=5, options=3):
    def some(unit):
        return (unit * options + rng.choice(options, rng.integers(1, options), replace=False)).tolist()

    def clause():
        return [some(unit) for unit in rng.choice(units, rng.integers(1, 3), replace=False)]

    costs = {name: rng.lognormal(0, 3 if name == "error" else 1, units * options) for name in QUANTITIES}
    charges = [Charge([clause(), clause()], {name: rng.lognormal() for name in QUANTITIES[::2]}) for _ in range(4)]
    ties = [([options + index], [index]) for index in range(options)]
    return Problem(np.repeat(np.arange(units), options), costs, {"bytes": 5.0}, charges, ties)


def by_hand(problem, choice):
    """The totals, or None if a tie is broken."""
    if any(set(by) & set(choice) and not set(needed) & set(choice) for needed, by in problem.ties):
        return None
    paid = [c for c in problem.charges if any(all(set(s) & set(choice) for s in clause) for clause in c.clauses)]
    return {
        name: problem.fixed.get(name, 0) + sum(cost[i] for i in choice) + sum(c.costs.get(name, 0) for c in paid)
        for name, cost in problem.costs.items()
    }


@pytest.mark.parametrize("seed", range(30))
def test_the_searches_agree_with_enumeration(seed):
    rng = np.random.default_rng(seed)
    problem = random_problem(rng)
    every = [t for choice in itertools.product(*np.arange(15).reshape(5, 3)) if (t := by_hand(problem, choice))]
    objective, *limited = rng.permutation(QUANTITIES)
    limits = {name: np.quantile([totals[name] for totals in every], rng.uniform(0.02, 0.6)) for name in limited}
    inside = [totals[objective] for totals in every if all(totals[name] <= limits[name] for name in limits)]
    exact = solve(problem, objective, limits)
    evolved = evolve(problem, objective, limits, rng, settings=Settings(generations=25)).best
    if not inside:
        assert exact is None
        assert evolved is None
        return
    assert problem.totals(exact) == pytest.approx(by_hand(problem, exact))
    assert by_hand(problem, exact)[objective] == pytest.approx(min(inside))
    assert by_hand(problem, evolved)[objective] == pytest.approx(min(inside))


def test_running_out_of_nodes_is_not_taken_for_having_no_answer(monkeypatch):
    """The limits leave room for one planted choice, and hardly any other."""
    monkeypatch.setattr("onnxmpq.search.ilp.MAX_NODES", 0)
    rng = np.random.default_rng(0)
    size = rng.integers(1, 1000, 30).astype(float)
    problem = Problem(np.repeat(np.arange(10), 3), {"error": rng.random(30), "bytes": size, "latency_ms": 1000 - size})
    planted = problem.totals(problem.first + rng.integers(3, size=10))
    limits = {name: float(planted[name]) for name in QUANTITIES[1:]}
    assert problem.totals(solve(problem, "error", limits, gap=0.01))["bytes"] == planted["bytes"]


def worked_example():
    """EvoQ's four layers, each with the options 2, 4 and 8 bits."""
    error = np.array([[1.5, 0.3, 0], [0.2, 0.04, 0], [0.22, 0.05, 0], [1.6, 0.35, 0]])
    bits = np.outer([100, 400, 400, 100], [2, 4, 8])
    return Problem(np.repeat(np.arange(4), 3), {"error": error.ravel(), "bytes": bits.ravel()})


@pytest.mark.parametrize("seeded", [True, False])
def test_evoq_finds_the_optimum_of_its_worked_example(seeded):
    problem = worked_example()
    assert problem.totals(np.array([2, 4, 6, 11]))["error"] == pytest.approx(0.26)  # the genome 8, 4, 2, 8
    found = evolve(
        problem, "error", {"bytes": 4000}, np.random.default_rng(0), settings=Settings(generations=10, seeded=seeded)
    )
    assert (2 ** (found.best % 3 + 1)).tolist() == [8, 2, 4, 8]
    assert problem.totals(found.best)["error"] == pytest.approx(0.25)
    front = problem.totals(found.front)
    assert np.all(np.diff(front["error"]) < 0)
    assert np.all(np.diff(front["bytes"]) > 0)


def test_real_forward_passes_overrule_the_table():
    problem = worked_example()

    def real(choice):  # the second layer at 2 bits does more harm than its price says
        return float(problem.totals(choice)["error"]) + (choice[1] == 3)

    best = evolve(problem, "error", {"bytes": 4000}, np.random.default_rng(0), evaluate=real).best
    assert (2 ** (best % 3 + 1)).tolist() == [8, 4, 2, 8]


def test_haq_maps_actions_to_bits_as_the_paper_does():
    for action in np.linspace(0.003, 0.997, 50):
        assert haq.width(action, np.arange(2, 9)) == round(2 - 0.5 + action * (8 - 2 + 1))


def test_haq_learns_more_than_random_search_and_keeps_its_budget():
    rng, bits = np.random.default_rng(0), np.array(list(itertools.product(range(2, 9), repeat=2)))
    sizes, fragility = rng.lognormal(0, 1, (2, 12, 1))
    costs = {"error": (fragility * (4.0**-bits).sum(1)).ravel(), "latency_ms": (sizes * bits.prod(1)).ravel()}
    problem, limits = Problem(np.repeat(np.arange(12), 49), costs), {"latency_ms": 30 * sizes.sum()}
    layers = haq.Layers(np.arange(12), np.column_stack([sizes, rng.random((12, 6))]), np.tile(bits, (12, 1)))
    agent, blind = (haq.search(problem, "error", limits, layers, rng, episodes=150, warm_up=n) for n in (20, 150))
    assert overrun(problem.totals(agent), limits) == 0
    assert problem.totals(agent)["error"] < 0.7 * problem.totals(blind)["error"]


def test_a_networks_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    network, x, g = Network(5, rng), rng.normal(size=(7, 5)), rng.normal(size=7)
    before, direction, nudge = network(x), rng.normal(size=len(network.values)), rng.normal(size=x.shape)
    by_value, by_input = network.gradients(g)
    assert g @ (network(x + 1e-7 * nudge) - before) / 1e-7 == pytest.approx((by_input * nudge).sum(), rel=1e-3)
    network.values += 1e-7 * direction
    assert g @ (network(x) - before) / 1e-7 == pytest.approx(by_value @ direction, rel=1e-3)


def test_ddpg_finds_the_best_action_of_each_state():
    rng = np.random.default_rng(0)
    agent = Agent(1, rng)
    for _ in range(1200):
        states, actions = rng.integers(2, size=(64, 1)).astype(float), rng.random(64)
        agent.learn(states, actions, -10 * (actions - 0.2 - 0.6 * states[:, 0]) ** 2, states, np.zeros(64))
    assert [agent.act(np.array([state])) for state in (0.0, 1.0)] == pytest.approx([0.2, 0.8], abs=0.1)


def test_the_index_by_hand():
    index = Index(float_bytes=800, threshold=0.8)
    assert index.of(100, 3, 0.9) == pytest.approx((8 * 0.9 / 2, 8 * 0.1 / 2))
    assert index.of(50, 1, 0.5) == pytest.approx((16 * 0.5, 0))


def test_a_curve_that_never_rises_is_the_isotonic_regression():
    for values in np.random.default_rng(0).random((20, 7)):
        assert never_rising(values) == pytest.approx(isotonic_regression(values, increasing=False).x)
