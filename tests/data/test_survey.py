import pickle

import numpy as np
import pytest
from graphs import build, mlp, normal, run, sqnr_db
from numpy.lib.stride_tricks import sliding_window_view

import onnxmpq
from onnxmpq import InputError
from onnxmpq.data.samples import Sample, shuffled
from onnxmpq.data.survey import InputSummary, divide
from onnxmpq.resources import bundled

CLIP = np.arange(400) // 50


def integers(high, *shape):
    return np.random.default_rng(0).integers(0, high, shape)


def samples_of(**arrays):
    count = len(next(iter(arrays.values())))
    return shuffled([Sample(i, lambda i: {k: x[i : i + 1] for k, x in arrays.items()}) for i in range(count)], 0)


def divided(validation=None, **arrays):
    return divide(samples_of(**arrays), validation, list(arrays), True)


def digits():
    return next(iter(np.load(bundled("models") / "demo" / "digits.npz").values()))


def padded():
    ids = (5 + integers(3000, 300, 64)) * (np.arange(64) < 2 + integers(5, 300, 1))
    return {"mask": (ids > 0).astype(np.float32), "ids": ids}


def edited():
    ids = integers(9999, 8, 16)[CLIP]
    ids[np.arange(400), integers(16, 400)] = integers(9999, 400)
    return ids


INDEPENDENT = {
    "digits": lambda: {"x": digits()},
    "normals": lambda: {"x": normal(300, 3, 8, 8)},
    "one column": lambda: {"x": normal(300, 1)},
    "four columns": lambda: {"x": normal(300, 4)},
    "one large column": lambda: {"x": normal(300, 40) * np.float32([1e5] + [1] * 39)},
    "two factors": lambda: {"x": (normal(300, 2) @ normal(2, 64)).reshape(300, 8, 8)},
    "classes": lambda: {"x": 5 * normal(3, 16)[integers(3, 300)] + normal(300, 16)},
    "categories": lambda: {"x": integers(3, 300, 4)},
    "loud and faint": lambda: {"x": normal(300, 400) * np.exp(2 * normal(300, 1))},
    "four letters": lambda: {"x": integers(4, 300, 40)},
    "template": lambda: {"x": np.hstack([np.tile(np.arange(90), (300, 1)), integers(9999, 300, 6)])},
    "padded texts": padded,
}
CLIPS = {
    "repeats": lambda: normal(8, 4)[CLIP],
    "noisy frames": lambda: normal(8, 3, 16, 16)[CLIP] + 0.1 * normal(400, 3, 16, 16),
    "noisy rows": lambda: normal(8, 64)[CLIP] + 0.05 * normal(400, 64),
    "noisy digits": lambda: digits()[CLIP] + 0.05 * digits().std() * normal(400, *digits().shape[1:]),
    "windows": lambda: sliding_window_view(normal(8, 249), 200, axis=1).reshape(400, 200),
    "edited texts": edited,
    "strings": lambda: np.array([f"{integers(99, 8, 20)[clip]} {i}" for i, clip in enumerate(CLIP)], object),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_samples_are_split_as_they_were_drawn(kind):
    samples = samples_of(**(arrays := INDEPENDENT[kind]()))
    parts, summary, notes = divide(samples, None, list(arrays), True)
    assert [x.index for x in (*parts.validation, *parts.tune, *parts.fit)] == [x.index for x in samples]
    assert (len(parts.validation), summary.distinct, notes) == (len(samples) // 4, len(samples), [])


@pytest.mark.parametrize("kind", CLIPS)
def test_a_clip_is_one_group_in_one_part(kind):
    parts, summary, notes = divided(x=CLIPS[kind]())
    assert len({(x.group, CLIP[x.index]) for x in parts}) == summary.distinct == 8
    for split in parts, parts.tuning_on(8):
        assert [len({CLIP[x.index] for x in part}) for part in (split.fit, split.tune, split.validation)] == [4, 2, 2]
    assert "400 samples count as 8" in notes[0]


def test_windows_along_one_series_are_cut_into_stretches():
    parts, summary, _ = divided(x=sliding_window_view(normal(3300), 64)[::8])
    assert 40 < summary.distinct < 100  # 52 windows do not overlap
    assert min(abs(a.index - b.index) for a in parts.validation for b in parts.calibration) > 4


def test_too_few_clips_are_refused():
    with pytest.raises(InputError, match="150 samples are copies or near-copies of only 3"):
        divided(x=CLIPS["noisy frames"]()[:150])


def test_validation_data_does_not_count_what_calibration_saw():
    x = normal(100, 32)
    parts, _, notes = divided(samples_of(x=x[50:]), x=x[:70])
    assert (sorted(x.index for x in parts.validation), len(parts.calibration)) == (list(range(20, 50)), 70)
    assert notes[0].startswith("20 of the 50 validation samples")
    with pytest.raises(InputError, match="other inputs as --val-data"):
        divided(samples_of(x=x), x=x)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (np.zeros((32, 128)), "'x' is 0 throughout"),
        (1e-60 * normal(32, 128).astype(float), "'x' is -?0 throughout"),
        ([np.ones((1 + i, 128)) for i in range(8)], "'x' is 1 throughout"),
        (np.tile(normal(128), (32, 1)), "'x' is the same in every sample"),
    ],
)
def test_constant_data_is_refused(data, cause):
    with pytest.raises(InputError, match=cause):
        onnxmpq.quantize(mlp(), data)


def test_the_summary_has_ranges_and_variety():
    x, mask = normal(64, 50), np.where(integers(2, 64, 3), -np.inf, 0)
    summary = divided(x=x, mask=mask, types=np.zeros((64, 2), int)).summary
    assert summary.inputs["x"] == InputSummary(x.min(), x.max(), (1, 50))
    assert (summary.inputs["mask"].low, summary.variety) == (0, pytest.approx(1, abs=0.1))
    still = normal(1, 3, 16, 16) + 0.3 * normal(64, 3, 16, 16)
    assert divided(x=still).summary.variety == pytest.approx(still.var(axis=0).mean() / still.var(), rel=0.1)


def test_a_sample_travels_with_its_group_and_name():
    sample = pickle.loads(pickle.dumps(Sample(3, lambda _: {"x": normal(2)}, group=7, name="a.npy")))
    assert (sample.group, sample.name, Sample(3, dict).group) == (7, "a.npy", 3)


def test_the_error_reported_for_clips_is_that_of_other_clips():
    frames = normal(8, 128)[CLIP] + 0.01 * normal(400, 128)
    result = onnxmpq.quantize(mlp(), frames, target="raspberry-pi-5", task="tensor", bits=[4], max_error=1)
    fresh = {"x": normal(500, 128, seed=1)}
    assert sqnr_db(run(mlp(), fresh), run(result.model, fresh)) > result.report.quantized.sqnr_db - 2


def summing():
    text = """sums (float[batch, time, 128] x) => (float[batch, 32] y) {
        total = ReduceSum <keepdims = 0> (x, axis)
        y = MatMul (total, w)
    }"""
    return build(text, w=(128, 32), axis=np.int64([1]))


def test_a_shape_that_no_sample_reaches_is_declined():
    options = {"target": "nvidia-t4", "effort": "fast"}
    with pytest.raises(InputError, match="128 on axis 1, but no sample has more than 16"):
        onnxmpq.quantize(summing(), normal(32, 16, 128), shape={"x": (1, 128, 128)}, **options)
    result = onnxmpq.quantize(summing(), normal(32, 16, 128), shape={"x": (64, 8, 128)}, **options)
    feed = {"x": normal(64, 8, 128)}
    got = run(result.model, feed)
    assert sqnr_db(run(summing(), feed), got) > 23
