"""A float model with the statistics of its activations: as it came, or rescaled."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnxmpq.cache import Cache
from onnxmpq.graph.chance import steadied
from onnxmpq.graph.layers import Layer
from onnxmpq.graph.model import Model, Seen
from onnxmpq.graph.steps import Step, find_steps, integer_tensors
from onnxmpq.hardware.schema import Conventions
from onnxmpq.hardware.target import Target
from onnxmpq.ops import find_layers
from onnxmpq.parallel import pmap
from onnxmpq.prepare.given import MAX_NAMED, ModelAndData
from onnxmpq.quant.statistics import Statistics
from onnxmpq.recovery.channels import Group, find_groups
from onnxmpq.recovery.rescale import Transform, choose_transform, rescaled, rescaled_statistics
from onnxmpq.runtime.session import trace
from onnxmpq.sensitivity.calibration import calibrate, merged


@dataclass(frozen=True, eq=False)
class Calibrated:
    model: Model
    layers: list[Layer]
    seen: dict[str, Seen]
    statistics: dict[str, Statistics]
    cache: Cache  # for the stages that follow from these
    rescale_bits: int | None = None

    @cached_property
    def steady(self) -> Model:
        """The form of the model that is run."""
        return steadied(self.model)

    def is_rare(self, layer: Layer) -> bool:
        return layer.input in self.statistics and self.statistics[layer.input].is_rare

    def rarity_notes(self, target: Target) -> list[str]:
        if not (names := [repr(layer.name) for layer in self.layers if self.is_rare(layer)]):
            return []
        listed = ", ".join(names[:MAX_NAMED]) + f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        outcome = "nothing was fitted to them" if target.graph.float_layers else "their ranges are guesses"
        return [f"Few samples reach {listed}, so {outcome}. Add samples that do."]


def steps_on(target: Target, model: Model, layers: Sequence[Layer]) -> list[Step]:
    return find_steps(model, layers, target.graph.quantize, target.graph.integer_ops)


class Calibration:
    """The statistics of the tensors that `targets` can quantize, and the model before and after rescaling."""

    def __init__(
        self,
        given: ModelAndData,
        targets: Sequence[Conventions],
        glance: int | None = None,
        unscaled: Collection[str] = (),
    ) -> None:
        """At most `glance` of the fitting samples are looked at, and as many of the tuning ones."""
        model, layers, samples = given.model, given.layers, given.samples
        self._given = given
        self._groups = find_groups(model, [x for x in layers if x.name not in unscaled], given.seen)
        steps = [step for x in targets for step in find_steps(model, layers, x.quantize, x.integer_ops)]
        axes: dict[str, int | None] = dict.fromkeys(integer_tensors(steps))
        axes |= {layer.input: layer.channel_axis for layer in layers if layer.input in axes}
        axes |= {name: axis for group in self._groups for name, axis in group.axes.items() if name in axes}
        self._cache = given.cache.under(axes, glance, unscaled)
        # Rescaling sees the fitting samples alone, so that the others show how far a channel can overshoot.
        self._fitted, tuned = self._cache.stage(
            "calibration", lambda: calibrate(steadied(model), axes, samples.fit[:glance], samples.tune[:glance])
        )
        self._transforms: dict[int, dict[Group, Transform]] = {}
        self._rescaled: dict[int, Calibrated] = {}
        self.plain = Calibrated(model, layers, given.seen, merged(self._fitted, tuned), self._cache)

    def transforms(self, bits: int) -> dict[Group, Transform]:
        """For the groups that gain by rescaling, if their weights are this wide."""
        if bits not in self._transforms:
            found = self._cache.under(bits).stage(
                "transforms", lambda: list(pmap(lambda x: choose_transform(x, self._fitted, bits), self._groups))
            )
            self._transforms[bits] = {group: x for group, x in zip(self._groups, found, strict=True) if x}
        return self._transforms[bits]

    def rescaled(self, bits: int | None) -> Calibrated:
        if bits is None or not self.transforms(bits):
            return self.plain
        if bits not in self._rescaled:
            self._rescaled[bits] = self._rescale(self.transforms(bits), bits)
        return self._rescaled[bits]

    def _rescale(self, transforms: dict[Group, Transform], bits: int) -> Calibrated:
        model = rescaled(self.plain.model, self.plain.layers, transforms)
        layers = find_layers(model)
        cache = self._cache.under(bits)
        seen = cache.stage("shapes", lambda: trace(steadied(model), self._given.example))
        statistics = rescaled_statistics(self.plain.statistics, transforms, layers)
        return Calibrated(model, layers, seen, statistics, cache, bits)
