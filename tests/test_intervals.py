"""Coverage, by simulation: a 95% interval must hold the truth about that often."""

import numpy as np
import pytest
from scipy import stats

from onnxmpq import UserMetric
from onnxmpq.metrics.intervals import margin, of_drop, of_error

RUNS = 400


def coverage(intervals, truth):
    return np.mean([low <= truth <= high for low, high in intervals])


@pytest.mark.parametrize(("lost", "gained"), [(0.005, 0), (0.02, 0.01), (0.05, 0.01), (0.2, 0.1)])
@pytest.mark.parametrize("count", [16, 64, 256])
def test_the_drop_in_accuracy(lost, gained, count):
    draws = np.random.default_rng(0).choice([1, -1, 0], (RUNS, count), p=[lost, gained, 1 - lost - gained])
    intervals = [of_drop(draw, np.ones(count), may_gain=True) for draw in draws]
    assert coverage(intervals, 100 * (lost - gained)) > 0.93
    assert np.mean(np.diff(intervals)) < 100 * (5 * ((lost + gained) / count) ** 0.5 + 6 / count)


def test_tokens_of_one_text_that_fail_together_count_as_one():
    draws = np.random.default_rng(0).beta(0.5, 9.5, (RUNS, 40))
    assert coverage([of_drop(draw, np.full(40, 500), may_gain=False) for draw in draws], 5) > 0.88


def test_a_skewed_error():
    draws = np.random.default_rng(0).lognormal(0, 1, (RUNS, 64))
    assert coverage([of_error(draw, np.ones(64)) for draw in draws], np.exp(0.5)) > 0.9


def test_the_users_metric_sees_no_sample_twice_and_is_covered():
    def mean_loss(outputs, indices):
        assert len(set(indices)) == len(indices) == len(outputs)
        return np.mean(outputs)

    metric, draws = (
        UserMetric("loss", mean_loss, higher_is_better=False),
        np.random.default_rng(0).normal(2, 3, (200, 50)),
    )
    assert coverage([metric.score(np.ones(50), 1 + draw, range(50)).interval for draw in draws], 2) > 0.9


@pytest.mark.parametrize("count", [2, 3, 5, 12, 30, 256, 100_000])
def test_the_margin_is_students(count):
    assert margin(1, count) == pytest.approx(stats.t.ppf(0.975, count - 1), rel=1e-4)
