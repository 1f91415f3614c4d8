"""What is learned from the data before any search: ranges, rounded weights, and their prices."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from onnxmpq.autodiff.probing import probed_gradients
from onnxmpq.costs.costs import AllowedFormats
from onnxmpq.formats import Grid, Site
from onnxmpq.graph.layers import by_store
from onnxmpq.graph.steps import Step, integer_tensors
from onnxmpq.hardware.target import Target
from onnxmpq.options import Calibrator
from onnxmpq.parallel import pmap
from onnxmpq.prepare.calibration import Calibrated
from onnxmpq.prepare.given import ModelAndData
from onnxmpq.prepare.rounding import EncodingsByGrid, compensated, nearest
from onnxmpq.quant.allocation import Rounding
from onnxmpq.quant.weights import stored_bytes
from onnxmpq.sensitivity.entropy import ranges_by_divergence
from onnxmpq.sensitivity.gradient import price_by_gradient
from onnxmpq.sensitivity.measured import price_by_measuring
from onnxmpq.sensitivity.prices import Prices

MIN_DRAWS = 48  # a small model's few samples are probed several times each
SMALL_MODEL = 1_000_000  # weights
MAX_MEASURED_SAMPLES = 32  # where measuring stands in for the gradient


@dataclass(frozen=True, repr=False)
class Wanted:
    """What to round and to price."""

    grids: dict[str, set[Grid]] = field(default_factory=lambda: defaultdict(set))  # by store
    static: dict[Site, None] = field(default_factory=dict)
    dynamic: dict[str, None] = field(default_factory=dict)

    def add(self, steps: Iterable[Step], allowed: AllowedFormats, target: Target) -> "Wanted":
        for step in steps:
            for format_ in allowed[step.name]:
                if step.layer and (grid := target.grid(step.layer.kind, format_)):
                    self.grids[step.layer.store].add(grid)
                if format_.is_static:
                    self.static.update({(name, target.levels(format_)): None for name in integer_tensors([step])})
                if format_.dynamic:
                    self.dynamic[step.inputs[0]] = None
        return self

    def __repr__(self) -> str:
        return repr(([(store, sorted(grids)) for store, grids in self.grids.items()], self.static, self.dynamic))


@dataclass(frozen=True, eq=False)
class Pricing:
    base: Calibrated
    encodings: EncodingsByGrid
    prices: Prices
    obstacles: Mapping[str, str]  # by tensor: why it was measured, and not priced by its gradient
    sizes: dict[str, dict[Grid, int]]  # by store: the bytes of each encoding


def price_formats(
    given: ModelAndData,
    base: Calibrated,
    wanted: Wanted,
    rounding: Rounding,
    calibrator: Calibrator = "gradient",
    measure: bool = False,
    glance: int | None = None,
) -> Pricing:
    """Prices come from the gradient wherever it reaches, unless `measure`, and from measuring elsewhere.

    They are taken on the first `glance` tuning samples, or on all.
    """
    given = replace(given, tuning=given.tuning[:glance])
    cache, stores = base.cache.under(wanted, rounding), by_store(base.layers)
    narrow = {store: [grid for grid in grids if not grid.is_wide] for store, grids in wanted.grids.items()}
    if rounding == "compensated":
        encodings = compensated(given, base, narrow, cache)
    else:
        encodings = cache.stage("rounding", lambda: nearest(base, narrow, correct_bias=rounding == "nearest"))

    def sizes_of(store: str) -> dict[Grid, int]:
        return {grid: stored_bytes(stores[store][0], grid, x.codes) for grid, x in encodings[store].items()}

    prices, obstacles = cache.under(calibrator, measure, glance).stage(
        "prices", lambda: _priced(given, base, wanted, encodings, calibrator, measure)
    )
    sizes = cache.stage("sizes", lambda: dict(zip(encodings, pmap(sizes_of, encodings), strict=True)))
    for store, grids in wanted.grids.items():
        for wide in (grid for grid in grids if grid.is_wide):  # few layers need one, so none is rounded yet
            known = prices.weights.setdefault(store, {})
            # Each bit quarters the error, but for one: a wide grid has no compensation.
            known[wide] = min((x / 4 ** (wide.bits - 9) for grid, x in known.items() if grid.bits == 8), default=0.0)
            sizes.setdefault(store, {})[wide] = stored_bytes(stores[store][0], wide)
    return Pricing(base, encodings, prices, obstacles, sizes)


def _priced(
    given: ModelAndData,
    base: Calibrated,
    wanted: Wanted,
    encodings: EncodingsByGrid,
    calibrator: Calibrator,
    measure: bool,
) -> tuple[Prices, Mapping[str, str]]:
    model, layers, metric, tune = base.steady, base.layers, given.metric, [case.sample for case in given.tuning]
    ranges = {site: base.statistics[site[0]].range for site in wanted.static}
    fixed = (
        ranges_by_divergence(model, ranges, tune) if calibrator == "kl" else ranges if calibrator == "minmax" else {}
    )
    listed = {store: list(by_grid.values()) for store, by_grid in encodings.items()}
    prices, obstacles = Prices(), dict[str, str]()
    if not measure and (known := [layer for layer in layers if layer.input]):
        tensors = [*(name for name, _ in ranges), *wanted.dynamic]
        outputs, inputs = [x.output for x in known], [x.input for x in known]
        gradients = probed_gradients(model, given.example, metric, tensors + outputs, tensors + inputs)
        repeats = -(-MIN_DRAWS // len(tune)) if sum(layer.array.size for layer in layers) < SMALL_MODEL else 1
        prices = price_by_gradient(gradients, metric, tune, layers, listed, ranges, fixed, wanted.dynamic, repeats)
        obstacles |= gradients.obstacles
        del gradients
    cases = given.tuning if measure else given.tuning[:MAX_MEASURED_SAMPLES]
    prices |= price_by_measuring(
        model,
        base.seen,
        metric,
        [case.sample for case in cases],
        [case.expected for case in cases],
        layers,
        {store: found for store, found in listed.items() if store not in prices.weights},
        {site: fixed.get(site, range_) for site, range_ in ranges.items() if site not in prices.static},
        [name for name in wanted.dynamic if name not in prices.dynamic],
    )
    return prices, obstacles
