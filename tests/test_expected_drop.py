"""The smooth estimate of the drop, by simulation against the flips of 200,000 samples."""

import numpy as np
import pytest

from onnxmpq.metrics import fit_metric


def model(kind, count, noise, rng):
    """Scores, and the same with noise."""
    if kind == "saturating":  # sure of most samples, and noisiest where it is not
        hidden = rng.normal(0, 2, (count, 1))
        return (np.tanh(x) * [4, -4] for x in (hidden, hidden + rng.normal(0, noise, hidden.shape)))
    scores = rng.normal(0, 2, (count, 10))
    scores[:, 0] += 7 * (kind == "confident")
    gains = rng.lognormal(0, 0.5, (count, 1))
    return scores, scores + gains * rng.normal(0, noise, scores.shape)


def quality(want, got, groups=None, labels=None):
    pairs = [({"y": np.float32([a])}, {"y": np.float32([b])}) for a, b in zip(want, got, strict=True)]
    metric = fit_metric("classify", [pair[0] for pair in pairs])
    labels = [None] * len(pairs) if labels is None else labels[:, None]
    return metric.total([metric.compare(*pair, label) for pair, label in zip(pairs, labels, strict=True)], groups)


@pytest.mark.parametrize("kind", ["plain", "confident", "saturating"])
@pytest.mark.parametrize(("count", "noise"), [(16, 0.03), (64, 0.03), (64, 0.3)])
def test_it_is_near_the_true_rate_and_steadier_than_counting(kind, count, noise):
    rng = np.random.default_rng(0)
    want, got = model(kind, 200_000, noise, rng)
    truth = 100 * np.mean(want.argmax(1) != got.argmax(1))
    found = [quality(*model(kind, count, noise, rng)) for _ in range(60)]
    expected, counted = np.array([(x.points.expected_drop, x.drop) for x in found]).T
    assert expected.min() > 0
    assert 0.7 < expected.mean() / truth < 2
    assert np.abs(expected - truth).mean() < np.abs(counted - truth).mean()
    assert np.mean([x.points.expected_interval[1] >= truth for x in found]) >= 0.9


def test_no_noise_is_no_drop_and_much_noise_is_counted():
    want, got = model("plain", 400, 3, np.random.default_rng(0))
    assert quality(want, want).points.expected_interval == (0, 0)
    assert quality(want, got).points.expected_drop == pytest.approx(quality(want, got).drop, rel=0.01)


def test_flips_of_wrong_answers_cost_less():
    want, got = model("plain", 64, 0.05, np.random.default_rng(0))
    right, wrong = (quality(want, got, labels=x).points.expected_drop for x in (want.argmax(1), want.argmin(1)))
    assert right == quality(want, got).points.expected_drop > 2 * wrong > 0


def test_copies_in_one_group_count_once():
    want, got = model("plain", 8, 0.3, np.random.default_rng(0))
    once, copies = quality(want, got), [x.repeat(30, 0) for x in (want, got)]
    grouped, apart = quality(*copies, np.arange(240) // 30), quality(*copies)
    assert (grouped.samples, grouped.distinct_answers) == (8, len(set(want.argmax(1))))
    assert grouped.errors == pytest.approx(np.repeat(once.errors, 30))
    for name in "error_interval", "noise_interval", "drop_interval":
        assert getattr(grouped, name) == pytest.approx(getattr(once, name))
    assert grouped.points.expected_interval[1] > 2 * apart.points.expected_interval[1]


def test_an_offset_is_no_variation():
    values = np.random.default_rng(0).normal([3, -3], 1, (500, 2))
    assert quality(values, values).varying_share == pytest.approx(0.1, rel=0.1)
