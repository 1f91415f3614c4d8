import numpy as np
import pytest
from graphs import build, cnn, inputs_for, normal, run, sqnr_db, transformer

import onnxmpq
from onnxmpq.formats import Grid
from onnxmpq.hardware.target import load_target
from onnxmpq.prepare.calibration import Calibration
from onnxmpq.prepare.pricing import Wanted, price_formats
from onnxmpq.recovery.channels import find_groups
from onnxmpq.recovery.curvature import Curvature
from onnxmpq.recovery.gptq import round_compensated
from onnxmpq.recovery.rescale import rescaled
from onnxmpq.sensitivity.calibration import calibrate


def correlated(groups, columns, mean=0.0):
    x = normal(groups, 4000, columns) @ (normal(groups, columns, columns) / columns**0.5 + 0.2) + np.float32(mean)
    return x, Curvature(x.swapaxes(1, 2) @ x / 4000, x.mean(axis=1), 10**9, None)


def test_one_cholesky_factor_gives_what_the_papers_inverse_updates_give():
    (_, curvature), weights, grid = correlated(1, 70), normal(12, 70), Grid(3)
    (encoding,) = round_compensated(weights, [grid], curvature, has_bias=False)
    h = curvature.second_moments[0].astype(float)
    inverse = np.linalg.inv(h + np.diag(0.003 * (np.diag(h) + np.diag(h).mean())))
    w, scales, codes = weights.astype(float), encoding.scales[:, 0], np.zeros(weights.shape)
    for k in np.argsort(-np.diag(h)):
        codes[:, k] = np.clip(np.rint(w[:, k] / scales), grid.low, grid.high)
        w -= np.outer((w[:, k] - codes[:, k] * scales) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    assert np.mean(codes == encoding.codes) > 0.98


@pytest.mark.parametrize(("groups", "columns"), [(1, 128), (4, 64), (24, 9)])
def test_the_bias_takes_up_the_mean_error(groups, columns):
    (x, curvature), weights = correlated(groups, columns, mean=1), normal(24, columns)
    (encoding,) = round_compensated(weights, [Grid(3)], curvature, has_bias=True)
    errors = (encoding.values() - weights).reshape(groups, -1, columns) @ x.swapaxes(1, 2)
    np.testing.assert_allclose(errors.mean(axis=2).ravel(), -encoding.bias_shift, atol=1e-3)


def test_a_rounding_does_not_depend_on_which_other_grids_are_wanted():
    (_, curvature), weights = correlated(1, 256), normal(37, 256)
    grids = [Grid(2), Grid(4, block=128), Grid(3.5, limit=64, coded=True)]
    for grid, together in zip(grids, round_compensated(weights, grids, curvature, True), strict=True):
        np.testing.assert_array_equal(together.codes, round_compensated(weights, [grid], curvature, True)[0].codes)


def test_compensation_lowers_the_held_out_error_of_every_kind_of_convolution(given_of):
    given = given_of(cnn())
    base, wanted = (
        Calibration(given, [load_target("cpu").graph]).plain,
        Wanted({x.store: {Grid(3)} for x in given.layers}),
    )
    nearest, compensated = (price_formats(given, base, wanted, how).prices.weights for how in ("plain", "compensated"))
    assert all(
        compensated[store][Grid(3)] < nearest[store][Grid(3)] for store in nearest if store != "make_a"
    )  # reads white noise


@pytest.mark.parametrize(("source", "multiplies"), [(cnn, 0), (transformer, 1)])
def test_any_rescaling_of_the_groups_leaves_the_function_unchanged(given_of, source, multiplies):
    given, rng = given_of(source(), 16), np.random.default_rng(0)
    groups, transforms = find_groups(given.model, given.layers, given.seen), {}
    for group in groups:
        channels = next(given.seen[name].shape[axis] for name, axis in group.axes.items())
        transforms[group] = rng.normal(size=channels) * group.shiftable, rng.lognormal(size=channels)
    model, feed = rescaled(given.model, given.layers, transforms), inputs_for(source(), 8, seed=1)
    assert (len(groups), sum(group.needs_multiply for group in groups)) == (3, multiplies)
    assert sqnr_db(run(source(), feed), run(model, feed)) > 80


def test_rescaled_statistics_are_those_of_the_rescaled_model(given_of):
    given = given_of(transformer(), 32)
    base = Calibration(given, [load_target("cpu").graph]).rescaled(8)
    for name, seen in calibrate(base.model, {x.input: -1 for x in base.layers[1:]}, given.samples.calibration)[
        0
    ].items():
        np.testing.assert_allclose(base.statistics[name].high, seen.high, rtol=1e-3, atol=1e-3)


def test_equalising_rescues_a_cnn_whose_channels_differ_in_size():
    gain = np.geomspace(0.02, 5, 16, dtype=np.float32)
    text = "g (float[n, 4, 8, 8] x) => (float[n, 16, 4, 4] y) { a = Conv (x, wa) r = Relu (a) y = Conv (r, wb) }"
    model = build(
        text, wa=normal(16, 4, 3, 3) * gain[:, None, None, None], wb=normal(16, 16, 3, 3) / gain[:, None, None]
    )
    steps = onnxmpq.quantize(model, inputs_for(model, 64), target="nvidia-t4").report.recovery
    step = next(step for step in steps if step.step == "rescaling")
    assert (step.step, step.kept) == ("rescaling", True)
    assert step.error_after < step.error_before / 10
