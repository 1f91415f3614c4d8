"""Each task's measure against scikit-learn's or a plain loop's, and each loss against its own differences."""

import numpy as np
import pytest
from graphs import normal
from scipy.special import expit, log_softmax
from sklearn import metrics

from onnxmpq.metrics import fit_metric
from onnxmpq.metrics.fitting import metric_for
from onnxmpq.metrics.tasks import Evidence


def quality(metric, want, got, labels=None):
    labels = [None] * len(want) if labels is None else labels
    return metric.total(map(metric.compare, want, got, labels))


def feeds(rows):
    return [{"y": row[None]} for row in rows]


def noisy(values, size=0.3):
    return values + size * normal(*values.shape, seed=9)


def test_masks_have_their_mean_iou():
    want, truth = normal(6, 4, 16, 16), np.random.default_rng(0).integers(0, 4, (6, 16, 16))
    metric = metric_for("classify", Evidence(feeds(want), ["y"], [], class_axis=1))
    found = quality(metric, feeds(want), feeds(noisy(want)), truth[:, None])
    answers = noisy(want).argmax(1).ravel()
    for value, against in (found.agreement, want.argmax(1)), (found.accuracy, truth):
        assert value == pytest.approx(100 * metrics.jaccard_score(against.ravel(), answers, average="macro"))


def test_a_small_foreground_is_not_lost_among_the_pixels():
    want, got = (np.int64(x > 1.9) for x in (normal(8, 32, 32), noisy(normal(8, 32, 32), 0.1)))
    found = quality(fit_metric("tensor", feeds(want)), feeds(want), feeds(got))
    assert found.drop == pytest.approx(100 - 100 * metrics.jaccard_score(want.ravel(), got.ravel(), average="macro"))
    assert found.error == pytest.approx(found.drop / 100, rel=0.2)
    assert found.error > 10 * np.mean(want != got)


@pytest.mark.parametrize("form", [lambda x: x, expit])
def test_label_decisions_have_their_f1(form):
    want = normal(50, 12) * 3 - 3
    found = quality(fit_metric("multi-label", feeds(form(want))), feeds(form(want)), feeds(form(noisy(want))))
    assert found.agreement == pytest.approx(100 * metrics.f1_score(want > 0, noisy(want) > 0, average="micro"))
    assert found.points.expected_drop == pytest.approx(found.drop, rel=0.5)


def test_numbers_have_their_r_squared():
    want = normal(40, 2) * np.float32([1, 50]) + 300
    got, truth = noisy(want), want + normal(40, 2, seed=3) / 2
    found = quality(fit_metric("regress", feeds(want)), feeds(want), feeds(got), truth[:, None])
    assert found.agreement == pytest.approx(100 * metrics.r2_score(want, got)) == pytest.approx(100 - 100 * found.error)
    assert found.drop == pytest.approx(100 * (metrics.r2_score(truth, want) - metrics.r2_score(truth, got)), rel=1e-3)


def test_the_interval_of_r_squared_holds_the_truth():
    draws = np.random.default_rng(0).normal(size=(100, 2, 32, 1)).astype(np.float32)
    found = [quality(fit_metric("regress", feeds(y)), feeds(y), feeds(y + e / 10)) for y, e in draws]
    assert np.mean([x.drop_interval[0] < 1 < x.drop_interval[1] for x in found]) > 0.88


def test_candidates_have_their_ndcg():
    want, truth = normal(5, 20), np.random.default_rng(0).integers(0, 4, (5, 20))
    labels = np.stack([np.repeat(np.arange(5), 20), truth.ravel()], axis=1)[:, None]
    before, after = (feeds(x.reshape(-1, 1)) for x in (want, noisy(want)))
    found = quality(fit_metric("rank", before), before, after, labels)
    assert found.accuracy == pytest.approx(100 * metrics.ndcg_score(truth, noisy(want), k=10))
    gains = 1 / (1 + (-want).argsort().argsort())
    assert found.agreement == pytest.approx(100 * metrics.ndcg_score(gains, noisy(want), k=10))


def detections(seed, count=12):
    """Corners, score and class."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 200, (count, 2))
    columns = corners, corners + rng.uniform(20, 60, (count, 2)), rng.uniform(0, 1, count), rng.integers(0, 3, count)
    return np.column_stack(columns).astype(np.float32)


def centred(rows):
    return np.c_[(rows[:, :2] + rows[:, 2:4]) / 2, rows[:, 2:4] - rows[:, :2]]


def by_class(rows):
    return (rows[:, 5:] == np.arange(3)) * rows[:, 4:5]


def grid(columns):
    return np.pad(columns, [(0, 1100), (0, 0)])[None].astype(np.float32)


LAYOUTS = {
    "joined": lambda x: {"y": x[None]},
    "class first": lambda x: {"y": np.c_[0 * x[:, 0], x[:, [5, 4, 0, 1, 2, 3]]]},
    "apart": lambda x: {"labels": np.int64(x[None, :, 5]), "boxes": x[None, :, :4], "scores": x[None, :, 4]},
    "queries": lambda x: {
        "logits": np.log(
            np.c_[
                by_class(x),
                1 - x[:, 4],
            ].clip(1e-9)
            * 99
        )[None].repeat(3, 1)
        + [[0, 0, 0, 0], [0, 0, 0, 20], [0, 0, 0, 20]] * len(x),
        "boxes": centred(x)[None].repeat(3, 1) / 300,
    },
    "grid": lambda x: {"y": grid(np.c_[centred(x), by_class(x)]).swapaxes(1, 2)},
    "objectness": lambda x: {"y": grid(np.c_[centred(x), x[:, 4] ** 0.5, by_class(x) ** 0.5])},
}


def plain_map(wants, gots):
    def iou(a, b):
        shared = np.prod((np.minimum(a[2:4], b[2:4]) - np.maximum(a[:2], b[:2])).clip(0))
        return shared / (np.prod(a[2:4] - a[:2]) + np.prod(b[2:4] - b[:2]) - shared)

    found = []
    for class_ in range(3):
        truths = [(i, row) for i, x in enumerate(wants) for row in x if row[5] == class_ and row[4] >= 0.5]
        ranked = sorted(((i, row) for i, x in enumerate(gots) for row in x if row[5] == class_), key=lambda x: -x[1][4])
        for least in np.linspace(0.5, 0.95, 10):
            free, curve = dict(enumerate(truths)), []
            for tries, (i, row) in enumerate(ranked, 1):
                best, place = max(((iou(row, x), k) for k, (j, x) in free.items() if j == i), default=(0, 0))
                if best >= least:
                    del free[place]
                curve.append(((hits := len(truths) - len(free)) / len(truths), hits / tries))
            found += [max((p for r, p in curve if r >= recall), default=0) for recall in np.linspace(0, 1, 101)]
    return 100 * np.mean(found)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_detections_in_any_layout_have_their_map(layout):
    wants = [detections(seed) for seed in range(6)]
    gots = [x + normal(12, 6, seed=i) * np.float32([2, 2, 2, 2, 0.05, 0]) for i, x in enumerate(wants)]
    gots = [np.c_[x[:, :4], x[:, 4].clip(0.01, 0.99), x[:, 5]] for x in gots]
    want, got = ([LAYOUTS[layout](x) for x in rows] for rows in (wants, gots))
    found = quality(fit_metric("detect", want), want, got)
    assert 30 < found.agreement == pytest.approx(plain_map(wants, gots), abs=0.01)


@pytest.mark.parametrize("layout", ["joined", "class first", "apart"])
def test_rows_in_another_order_are_no_damage_but_lost_rows_are(layout):
    want, turned, cut = ([LAYOUTS[layout](detections(i)[rows]) for i in range(4)] for rows in np.s_[:, ::-1, :6])
    metric = fit_metric("detect", want)
    same, less = quality(metric, want, turned), quality(metric, want, cut)
    assert (same.error, same.noise_ratio, same.discrete_mismatch, same.drop) == (0, 0, 0, 0)
    assert less.drop > 30
    assert less.error > 0.03


CASES = {
    "pixels": ("classify", {"y": log_softmax(normal(2, 5, 3, 3), 1)}, 1),
    "logits": ("multi-label", {"y": normal(4, 6) - 1}, -1),
    "probabilities": ("multi-label", {"y": expit(normal(4, 6))}, -1),
    "offset": ("tensor", {"y": normal(9, 2) + 30}, -1),
    "numbers": ("regress", {"y": normal(9, 2) * np.float32([1, 9])}, -1),
    "scores": ("rank", {"y": normal(9)}, -1),
    **{name: ("detect", layout(detections(0)), -1) for name, layout in LAYOUTS.items()},
}


@pytest.mark.parametrize("case", CASES)
def test_probes_and_slopes_follow_the_loss(case):
    task, want, axis = CASES[case]
    floats, rng = [name for name, y in want.items() if y.dtype.kind == "f"], np.random.default_rng(0)
    metric = metric_for(task, Evidence([want], floats, [], class_axis=axis))
    change = {x: 1e-3 * normal(*want[x].shape, seed=1) * want[x] * (want[x] % 1 != 0) for x in floats}
    got = want | {name: want[name] + change[name] for name in floats}

    def along(gradient):
        return sum(np.vdot(gradient[name], change[name]) for name in floats)

    guide = quality(metric, [want], [got]).guide
    assert 0.5 * np.mean([along(metric.probe(want, rng)) ** 2 for _ in range(600)]) == pytest.approx(guide, rel=0.2)
    assert 0.5 * along(metric.slope(want, got)) == pytest.approx(guide, rel=0.1)
