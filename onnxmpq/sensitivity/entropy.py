"""KL-divergence clipping, as HAQ uses it: the range whose quantized histogram is nearest to the true one."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from onnxmpq.data.samples import Sample
from onnxmpq.formats import Array, Levels, Site
from onnxmpq.graph.model import Model
from onnxmpq.graph.surgery import cut
from onnxmpq.parallel import pmap
from onnxmpq.quant.encoding import MIN_SPAN, Range
from onnxmpq.runtime.session import Session

BINS = 2048
CANDIDATES = 48


def ranges_by_divergence(model: Model, seen: Mapping[Site, Range], samples: Sequence[Sample]) -> dict[Site, Range]:
    peaks = {name: max(range_.high, -range_.low, MIN_SPAN) for (name, _), range_ in seen.items()}
    counts = _histograms(model, peaks, samples) if peaks else {}
    ranges = {}
    for (name, levels), range_ in seen.items():
        clip = peaks[name] * best_clip(counts[name], _levels_a_side(levels, range_))
        ranges[name, levels] = Range(max(range_.low, -clip), min(range_.high, clip))
    return ranges


def best_clip(counts: Array, levels: int) -> float:
    """The share of a histogram of magnitudes to keep, for KL(clipped ‖ quantized to `levels` values) to be least."""

    def divergence(end: int) -> float:
        kept = counts[:end].astype(np.float64)
        level = np.arange(end) * levels // end
        quantized = (np.bincount(level, kept) / np.maximum(np.bincount(level, kept > 0), 1))[level] * (kept > 0)
        kept[-1] += counts[end:].sum()
        # Both are shares of all the values, so that mass which is clipped away counts as lost.
        p, q = (shares[kept > 0] / counts.sum() for shares in (kept, quantized))
        return float(p @ np.log(p / np.maximum(q, 1e-12)))

    if levels >= len(counts) or not counts.any():
        return 1.0
    ends: Collection[int] = np.geomspace(len(counts), max(levels, len(counts) // 32), CANDIDATES).astype(int).tolist()
    return min(ends, key=divergence) / len(counts)


def _levels_a_side(levels: Levels, seen: Range) -> int:
    return 2 ** (levels.bits - (levels.symmetric or seen.low < 0))


def _histograms(model: Model, peaks: Mapping[str, float], samples: Sequence[Sample]) -> dict[str, Array]:
    session = Session(cut(model, peaks))

    def count(sample: Sample) -> dict[str, Array]:
        values = session.run(sample.load())  # zeros are exact in any range, so they have no say
        return {name: np.histogram(np.abs(x[x != 0]), BINS, (0, peaks[name]))[0] for name, x in values.items()}

    totals = {name: np.zeros(BINS, np.int64) for name in peaks}
    for counts in pmap(count, samples, "Counting activations"):
        for name in totals:
            totals[name] += counts[name]
    return totals
