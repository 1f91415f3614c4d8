import itertools

import numpy as np
import pytest
from graphs import build, loaded, normal

from onnxmpq.formats import Grid
from onnxmpq.metrics import fit_metric
from onnxmpq.ops import find_layers
from onnxmpq.quant.encoding import round_nearest
from onnxmpq.quant.statistics import Statistics
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.recovery.adam import Adam
from onnxmpq.recovery.adaround import learn_rounding
from onnxmpq.recovery.curvature import Curvature, steadier
from onnxmpq.recovery.findings import findings
from onnxmpq.recovery.kronecker import Sides
from onnxmpq.recovery.training import rate_at


def layer_of(weights):
    text = f"g (float[n, {weights.shape[1]}] x) => (float[n, {len(weights)}] y) {{ y = MatMul (x, w) }}"
    return find_layers(loaded(build(text, w=weights.T.astype(np.float32))))[0]


def problem(rows, columns, seed=0):
    """A layer, its sides, and the loss of any weights for it."""
    a, b = (
        normal(n, 2 * n, seed=seed + n) * 0.97 ** np.arange(2 * n) + normal(1, 2 * n, seed=seed) / 2
        for n in (rows, columns)
    )
    g, h, w = a @ a.T, (b @ b.T).astype(np.float32), normal(rows, columns, seed=seed)
    g, h = (x + np.diag(x.diagonal()) for x in (g, h))
    size, zero = np.sqrt(g.diagonal()), np.zeros((1, columns), np.float32)
    sides = Sides(Curvature(h[None], zero, 10**9, None), zero[0], g.diagonal(), g / size / size[:, None])
    return layer_of(w), sides, lambda values: np.vdot(g @ (values - w) @ h, values - w)


def test_learned_rounding_comes_near_the_best_of_all_roundings():
    ratios = []
    for layer, sides, loss in (problem(3, 4, seed) for seed in range(8)):
        (start,) = round_nearest(layer.matrix, [Grid(8)])
        below = np.floor(layer.matrix / start.scales)
        best = min(loss((below + np.reshape(up, (3, 4))) * start.scales) for up in itertools.product((0, 1), repeat=12))
        ratios.append([loss(x.values()) / best for x in (learn_rounding(layer, start, sides, 300), start)])
    learned, nearest = np.mean(ratios, axis=0)
    assert learned < 1.1 < 1.15 < nearest


@pytest.mark.parametrize("grid", [Grid(3), Grid(3, limit=64, coded=True)])
def test_annealing_beats_its_compensated_start_in_no_more_bytes(grid):
    layer, sides, loss = problem(48, 96)
    (nearest,) = round_nearest(layer.matrix, [grid])
    start, learned = (learn_rounding(layer, nearest, sides, iterations) for iterations in (0, 600))
    assert loss(learned.values()) < loss(start.values()) < 0.95 * loss(nearest.values())
    assert grid.low <= learned.codes.min() < learned.codes.max() <= grid.high
    assert stored_bytes(layer, grid, learned.codes) <= 1.01 * stored_bytes(layer, grid, nearest.codes)


def test_gains_count_only_as_far_as_two_halves_agree():
    noise = np.random.default_rng(0).lognormal(size=(2, 2000))
    assert steadier(noise)[1] < 0.15 < 0.95 < steadier(noise[0] * noise**0.1)[1]


def test_adamw_takes_a_first_step_of_its_rate_and_the_schedule_rises_then_falls():
    (adam := Adam(np.ones(2))).update(np.array([1e-4, -50]), 0.1, decay=0.5)
    np.testing.assert_allclose(adam.value, [0.4, 0.6], rtol=1e-5)
    assert [rate_at(step, 200) for step in (0, 9, 105, 200)] == pytest.approx([0.1, 1, 0.5, 0])


@pytest.mark.parametrize("task", ["classify", "embed", "tensor"])
def test_the_loss_has_the_slope_that_training_follows(task):
    reference = {"y": 3 * normal(2, 9), "z": normal(2, 5)}
    result, way = (
        {name: x + size * normal(*x.shape, seed=seed) for name, x in reference.items()}
        for size, seed in ((0.5, 1), (1, 2))
    )
    metric = fit_metric(task, [reference], noise_weight=0.3)
    up, down = (
        metric.total([metric.compare(reference, {x: result[x] + step * way[x] for x in result})]).guide
        for step in (0.01, -0.01)
    )
    slopes = metric.slope(reference, result)
    assert sum(np.vdot(slopes[name], way[name]) for name in way) == pytest.approx((up - down) / 0.02, rel=0.02)


@pytest.mark.parametrize(
    ("weights", "gain", "kinds"),
    [
        (normal(64, 256), 1, []),
        (np.sign(normal(64, 256)) + normal(64, 256, seed=1) / 5, 1, ["bimodal weights"]),
        (np.random.default_rng(0).standard_t(2.5, (64, 256)), 1, ["heavy-tailed weights"]),
        (normal(64, 256), np.where(np.arange(256) == 7, 30, 1), ["activation outliers"]),
    ],
)
def test_each_fault_is_found_and_a_plain_layer_has_none(weights, gain, kinds):
    seen = Statistics.of(normal(500, 256) * gain, -1)
    assert [kind for kind, *_ in findings(layer_of(weights), seen, "low")] == kinds
