"""DDPG (Lillicrap et al., 2016) for one action in [0, 1], in numpy."""

import itertools
import math

import numpy as np

from onnxmpq.formats import Array

HIDDEN = (64, 64)  # far narrower than the paper's, as a state is only ten numbers
ACTOR_RATE, CRITIC_RATE = 1e-4, 1e-3  # the paper's
TRACKING = 0.01  # how fast the target networks follow: slowly enough to hold still within an episode
BATCH = 64  # the paper's


class Network:
    """A multilayer perceptron with ReLU and one output, trained by Adam with its usual β of 0.9 and 0.999."""

    def __init__(self, inputs: int, rng: np.random.Generator) -> None:
        shapes = [(fan_in + 1, fan_out) for fan_in, fan_out in itertools.pairwise((inputs, *HIDDEN, 1))]  # bias last
        self.values = np.concatenate([rng.normal(0, (2 / rows) ** 0.5, rows * columns) for rows, columns in shapes])
        parts = np.split(self.values, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        self._layers = [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]  # views of `values`
        self._layers[-1] *= 0.01  # start with no opinion
        self._mean, self._square, self._updates = np.zeros_like(self.values), np.zeros_like(self.values), 0
        self._inputs: list[Array] = []

    def __call__(self, x: Array) -> Array:
        self._inputs = []
        for index, layer in enumerate(self._layers):
            self._inputs.append(np.maximum(x, 0) if index else x)
            x = self._inputs[-1] @ layer[:-1] + layer[-1]
        return x[:, 0]

    def gradients(self, g: Array) -> tuple[Array, Array]:
        """From the gradient of the latest call's outputs: those of the values, and of that call's inputs."""
        g, parts = g[:, None], []
        for index, (x, layer) in reversed(list(enumerate(zip(self._inputs, self._layers, strict=True)))):
            parts += [g.sum(axis=0), (x.T @ g).ravel()]
            g = g @ layer[:-1].T * (x > 0 if index else 1)
        return np.concatenate(parts[::-1]), g

    def descend(self, g: Array, rate: float) -> None:
        gradient, self._updates = self.gradients(g)[0], self._updates + 1
        self._mean += 0.1 * (gradient - self._mean)
        self._square += 0.001 * (gradient**2 - self._square)
        unbiased = rate * (1 - 0.999**self._updates) ** 0.5 / (1 - 0.9**self._updates)
        self.values -= unbiased * self._mean / (np.sqrt(self._square) + 1e-9)


class Agent:
    def __init__(self, features: int, rng: np.random.Generator) -> None:
        self.rng = rng
        self.actor, self.critic = Network(features, rng), Network(features + 1, rng)
        self._targets = Network(features, rng), Network(features + 1, rng)
        self._track(1.0)

    def act(self, state: Array) -> float:
        return 0.5 + 0.5 * math.tanh(self.actor(state[None])[0] / 2)

    def learn(self, states: Array, actions: Array, rewards: Array, following: Array, goes_on: Array) -> None:
        """One update for each network, towards Q = reward + Q′(following, μ′(following)), with no discount."""
        target_actor, target_critic = self._targets
        wanted = rewards + goes_on * target_critic(_joined(following, _sigmoid(target_actor(following))))
        self.critic.descend((self.critic(_joined(states, actions)) - wanted) / len(states), CRITIC_RATE)

        proposed = _sigmoid(self.actor(states))
        self.critic(_joined(states, proposed))
        slope = self.critic.gradients(np.ones(len(states)) / len(states))[1][:, -1]
        self.actor.descend(-slope * proposed * (1 - proposed), ACTOR_RATE)
        self._track(TRACKING)

    def _track(self, rate: float) -> None:
        for target, source in zip(self._targets, (self.actor, self.critic), strict=True):
            target.values += rate * (source.values - target.values)


def _joined(states: Array, actions: Array) -> Array:
    return np.column_stack([states, 4 * actions - 2])


def _sigmoid(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)
