from typing import get_args

import numpy as np
import pytest
from graphs import normal
from scipy.special import rel_entr, softmax

from onnxmpq import InputError
from onnxmpq.goals import Budget
from onnxmpq.metrics import Task, fit_metric
from onnxmpq.metrics.tasks import TASKS


def quality(task, want, got, **options):
    metric = fit_metric(task, [{"y": want}], **options)
    return metric.total([metric.compare({"y": want}, {"y": got})])


def test_each_task_has_its_textbook_error():
    want, got = normal(6, 10), normal(6, 10) + normal(6, 10, seed=1) / 5
    kl = rel_entr(softmax(want, 1), softmax(got, 1)).sum(1).mean()
    cosine = (want * got).sum(1) / np.linalg.norm(want, axis=1) / np.linalg.norm(got, axis=1)
    assert quality("classify", want, got).error == pytest.approx(kl, rel=1e-3)
    assert quality("classify", softmax(want, 1), softmax(got, 1)).error == pytest.approx(kl, rel=1e-3)
    assert quality("embed", want, got).error == pytest.approx(1 - cosine.mean(), rel=1e-3)
    assert quality("tensor", want, got).error == pytest.approx(np.square(got - want).sum() / np.square(want).sum())


@pytest.mark.parametrize(("task", "scale"), [("classify", 1), ("classify", 30), ("embed", 1), ("tensor", 1)])
def test_probes_have_the_metrics_curvature(task, scale):
    want, change, rng = normal(4, 10) * scale, normal(4, 10, seed=1) / 20, np.random.default_rng(0)
    metric = fit_metric(task, [{"y": want}], noise_weight=0.5)
    price = 0.5 * np.mean([(metric.probe({"y": want}, rng)["y"] * change).sum() ** 2 for _ in range(3000)])
    assert price == pytest.approx(quality(task, want, want + change, noise_weight=0.5).guide, rel=0.12)
    assert (metric.temperature > 1) == (scale > 1)


def test_small_scores_beside_large_boxes_count_separately():
    want = normal(8, 24, 16) * np.where(np.arange(24) < 4, 300, 1)[:, None].astype(np.float32)
    assert quality("tensor", want, want + 0.1 * normal(8, 24, 16, seed=1)).sqnr_db == pytest.approx(20, abs=0.5)


def test_masked_scores_are_no_signal():
    want = np.where(np.arange(10) < 3, -np.inf, normal(6, 10)).astype(np.float32)
    got = want + normal(6, 10, seed=1) / 10
    assert quality("classify", want, got).error == pytest.approx(
        quality("classify", want[:, 3:], got[:, 3:]).error, rel=1e-3
    )


@pytest.mark.parametrize("task", ["classify", "embed", "tensor"])
def test_an_output_that_is_not_finite_is_infinitely_wrong(task):
    assert quality(task, normal(4, 5), np.full((4, 5), np.nan, np.float32)).error == np.inf


@pytest.mark.parametrize(
    ("text", "quantity", "amount"),
    [
        ("6MB", "bytes", 6e6),
        (" 1.5 MiB", "bytes", 1.5 * 2**20),
        ("15 %", "bytes", 30),
        (999, "bytes", 999),
        ("250us", "latency_ms", 0.25),
        ("2J", "energy_mj", 2e3),
    ],
)
def test_budgets_as_people_write_them(text, quantity, amount):
    assert Budget.parse(text, quantity).of(200) == pytest.approx(amount)


@pytest.mark.parametrize("text", ["15", "0%", "-1MB", "4ms", "1,5MB", "", 0.15])
def test_an_unclear_budget_is_refused(text):
    with pytest.raises(InputError, match="--max-size"):
        Budget.parse(text, "bytes")


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_a_sample_without_rows_weighs_nothing(task):
    full, empty = {"y": normal(4, 8)}, {"y": normal(0, 8)}
    metric, noisy = fit_metric(task, [full, empty]), {"y": full["y"] + normal(4, 8, seed=1)}
    alone, both = (metric.total([metric.compare(full, noisy)] + [metric.compare(empty, empty)] * n) for n in (0, 1))
    assert (both.error, both.agreement) == (pytest.approx(alone.error), alone.agreement)


def test_each_task_that_can_be_named_has_a_rule():
    assert set(get_args(Task)) == set(TASKS)
