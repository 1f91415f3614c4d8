"""Gradient rules for operators that work value by value."""

import math
from collections.abc import Callable

import numpy as np

from onnxmpq.autodiff.tape import Rule, Tape
from onnxmpq.errors import Declined
from onnxmpq.formats import Array
from onnxmpq.graph.model import optional_input

TINY = 1e-20


def _between(t: Tape, x: str, low: str | Array | float, high: str | Array | float) -> str:
    return t.mul(t.test("Greater", x, low), t.test("Less", x, high))


def _leaky(t: Tape, slope: str | float) -> str:
    return t.add(t.mul(t.test("Greater", t.x, 0), t.sub(1, slope)), slope)


def _gelu(t: Tape, x: str) -> str:
    """Φ(x) + x·φ(x). The tanh form's slope differs from this by under 0.001."""
    density = t.mul(_bell(t, x, 0.5), 1 / math.sqrt(2 * math.pi))
    return t.add(t.mul(t.op("Erf", t.mul(x, math.sqrt(0.5))), 0.5), 0.5, t.mul(x, density))


def _bell(t: Tape, x: str, rate: float) -> str:
    return t.op("Exp", t.op("Max", t.mul(x, x, -rate), np.float32(-30)))  # the floor avoids slow denormal numbers


def _biased(t: Tape) -> str:
    return t.add(*filter(None, t.inputs))


def _quick_gelu(t: Tape) -> str:
    scaled = t.mul(t.x, t.attributes.get("alpha", 1.702))
    gate = t.op("Sigmoid", scaled)
    return t.mul(gate, t.add(t.mul(scaled, t.sub(1, gate)), 1))


def _mish(t: Tape) -> str:
    gate = t.op("Tanh", t.op("Softplus", t.x))
    return t.add(gate, t.mul(t.x, t.op("Sigmoid", t.x), t.sub(1, t.mul(gate, gate))))


def _elu(t: Tape) -> str:
    positive = t.test("Greater", t.x, 0)
    return t.add(positive, t.mul(t.sub(1, positive), t.add(t.y, t.attributes.get("alpha", 1.0))))


# dy/dx for the first input.
_SLOPES: dict[str, Callable[[Tape], str | float | Array]] = {
    "Neg": lambda t: -1,
    "Relu": lambda t: t.test("Greater", t.y, 0),
    "LeakyRelu": lambda t: _leaky(t, t.attributes.get("alpha", 0.01)),
    "PRelu": lambda t: _leaky(t, t.inputs[1]),
    "Elu": _elu,
    "Clip": lambda t: _between(t, t.y, optional_input(t.node, 1) or -math.inf, optional_input(t.node, 2) or math.inf),
    "Sigmoid": lambda t: t.mul(t.y, t.sub(1, t.y)),
    "HardSigmoid": lambda t: t.mul(_between(t, t.y, 0, 1), t.attributes.get("alpha", 0.2)),
    "HardSwish": lambda t: t.add(t.mul(_between(t, t.x, -3, 3), t.add(t.div(t.x, 3), 0.5)), t.test("Greater", t.x, 3)),
    "Tanh": lambda t: t.sub(1, t.mul(t.y, t.y)),
    "Softplus": lambda t: t.op("Sigmoid", t.x),
    "Mish": _mish,
    "Erf": lambda t: t.mul(_bell(t, t.x, 1), 2 / math.sqrt(math.pi)),
    "Gelu": lambda t: _gelu(t, t.x),
    "com.microsoft.Gelu": lambda t: _gelu(t, t.x),
    "com.microsoft.BiasGelu": lambda t: _gelu(t, _biased(t)),
    "com.microsoft.FastGelu": lambda t: _gelu(t, _biased(t)),
    "com.microsoft.QuickGelu": _quick_gelu,
    "Exp": lambda t: t.y,
    "Log": lambda t: t.div(1, t.add(t.x, TINY)),
    "Sqrt": lambda t: t.div(0.5, t.add(t.y, TINY)),
    "Reciprocal": lambda t: t.mul(t.y, t.y, -1),
    "Abs": lambda t: t.op("Sign", t.x),
    "Sin": lambda t: t.op("Cos", t.x),
    "Cos": lambda t: t.op("Neg", t.op("Sin", t.x)),
    "Pow": lambda t: t.mul(t.op("Pow", t.x, np.float32(t.constant(1) - 1)), np.float32(t.constant(1))),
    "ai.onnx.ml.Scaler": lambda t: np.array(t.attributes["scale"], np.float32),
}


def _unary(t: Tape, index: int) -> str:
    if index:
        raise Declined("only its first input has a rule")
    return t.unbroadcast(t.mul(t.g, _SLOPES[t.kind](t)), t.x)


def _where(t: Tape, index: int) -> str:
    chosen = t.graph.cast(t.x, np.float32)
    return t.mul(t.g, chosen if index == 1 else t.sub(1, chosen))


# The gradient of any input, still in the output's shape.
_BROADCASTING: dict[str, Rule] = {
    "Add": lambda t, i: t.g,
    "Sum": lambda t, i: t.g,
    "Expand": lambda t, i: t.g,
    "Sub": lambda t, i: t.op("Neg", t.g) if i else t.g,
    "Mul": lambda t, i: t.mul(t.g, t.inputs[1 - i]),
    "Div": lambda t, i: t.div(t.op("Neg", t.mul(t.g, t.y)) if i else t.g, t.inputs[1]),
    "Max": lambda t, i: t.mul(t.g, t.test("Equal", t.inputs[i], t.y)),
    "Min": lambda t, i: t.mul(t.g, t.test("Equal", t.inputs[i], t.y)),
    "Where": _where,
}

RULES: dict[str, Rule] = {
    **dict.fromkeys(_SLOPES, _unary),
    **dict.fromkeys(_BROADCASTING, lambda t, i: t.unbroadcast(_BROADCASTING[t.kind](t, i), t.inputs[i])),
    **dict.fromkeys(("Identity", "Dropout", "Cast", "CastLike"), lambda t, i: t.g),
}
