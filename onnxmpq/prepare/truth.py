"""Put the user's labels in the form that the task's measure takes, and refuse those that cannot be right."""

import itertools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from onnxmpq.errors import InputError
from onnxmpq.formats import Array, Feed
from onnxmpq.metrics import Metric
from onnxmpq.metrics.classes import Accuracy
from onnxmpq.metrics.detections import MeanAP
from onnxmpq.metrics.measures import Measure
from onnxmpq.metrics.numbers import NDCG, TOP
from onnxmpq.prepare.reference import Case

LOOKED_AT, LEAST_TELLING = 64, 8  # samples
SHUFFLES = 12
CLEAR_GAIN = 0.3  # of the way from chance to a perfect score; so much counts even where the samples are few
MIN_CANDIDATES = 3  # fewer say too little about a query's order


def with_truth(cases: Sequence[Case], metric: Metric, are_given: bool) -> list[Case]:
    """Labels that are not given come from the names of folders, which the float model has borne out."""
    measure = metric.measure
    labels = [case.sample.labels if are_given or isinstance(measure, Accuracy) else None for case in cases]
    if isinstance(measure, NDCG):
        labels = [*_candidates(cases, labels, measure)]
    elif cases and (known := [x for x in labels if x is not None]):
        if not measure:
            raise InputError(
                f"Labels need class scores or another measure, but the task is {metric.task}. "
                "Name the task with --task, or leave them out."
            )
        if isinstance(measure, MeanAP):
            labels = [*_objects(cases, known, measure)]
        else:
            labels = [measure.checked(x, case.expected.load()) for case, x in zip(cases, known, strict=True)]
    return [case._replace(sample=replace(case.sample, labels=x)) for case, x in zip(cases, labels, strict=True)]


def check_above_chance(cases: Sequence[Case], measure: Measure) -> None:
    """Chance is what the float model scores with the labels shuffled."""
    cases = [case for case in cases if case.sample.labels is not None][:LOOKED_AT]
    if len(cases) < LEAST_TELLING:
        return
    answers = [measure.answers(case.expected.load()) for case in cases]
    truths = [measure.truth(x, case.sample.labels) for x, case in zip(answers, cases, strict=True)]
    rng = np.random.default_rng(0)
    score, *shuffled = (
        measure.score([measure.mark(x, truths[i]) for x, i in zip(answers, order, strict=True)])
        for order in (range(len(cases)), *(rng.permutation(len(cases)) for _ in range(SHUFFLES)))
    )
    chance, spread = max(float(np.mean(shuffled)), 0), float(np.std(shuffled))
    if not spread and score > 0:  # the labels are all alike, or the answers are
        return
    if score <= chance + min(3 * spread + 1, CLEAR_GAIN * (100 - chance)) and chance < 90:
        raise InputError(
            f"The float model's {measure.name} on these labels is {score:.0f}%, and chance gives {chance:.0f}%. "
            "Check their order, how they number the classes, and how the inputs are prepared; or leave them out."
        )


def queries_of(feed: Feed) -> list[Hashable] | None:
    """Each row's query: the inputs named for it, or the first of a pair of texts."""
    if named := [
        x for name, x in feed.items() if x.ndim and any(word in name.lower() for word in ("query", "qid", "user"))
    ]:
        return [tuple(x[row % len(x)].tobytes() for x in named) for row in range(max(map(len, named)))]
    if (ids := feed.get("input_ids")) is None or ids.ndim != 2:
        return None
    texts = [row[mask > 0].tolist() for row, mask in zip(ids, feed.get("attention_mask", ids), strict=True)]
    return [tuple(text[: text.index(text[-1])] if text else ()) for text in texts]  # a separator ends each text


def _candidates(cases: Sequence[Case], labels: Sequence[Array | None], measure: NDCG) -> list[Array]:
    """Queries come from the labels, or else from the inputs. Or else each list of scores is one."""
    queries, relevances = list[Hashable](), []
    for place, (case, given) in enumerate(zip(cases, labels, strict=True)):
        count, (lists, width) = (scores := measure.answers(case.expected.load())).size, scores.shape
        if given is not None and given.shape == (count, 2) and width == 1:
            named, given = given[:, 0].tolist(), given[:, 1]
        elif width > 1:
            named = [(place, row) for row in range(lists) for _ in range(width)]
        else:
            named = queries_of(case.sample.load()) or []
        if given is not None and (given.size != count or given.dtype.names or given.min(initial=0) < 0):
            raise InputError(
                f"A sample has {given.size} labels for {count} scores. Give each a relevance of 0 or more."
            )
        queries += named if len(named) == count else [place] * count
        relevances.append(np.full(count, np.nan) if given is None else given.ravel())
    # Queries with few candidates here would score 100 whatever the noise, so they are ranked together.
    sizes, strays, ids = Counter(queries), itertools.count(), dict[Hashable, int]()
    numbers = (ids.setdefault(x, len(ids)) if sizes[x] >= MIN_CANDIDATES else -1 - next(strays) // TOP for x in queries)
    return [np.c_[list(itertools.islice(numbers, len(x))), x] for x in relevances]


def _objects(cases: Sequence[Case], labels: Sequence[Array], measure: MeanAP) -> list[Array]:
    """Detectors frame their boxes and number their classes in a few ways. The float model's mAP tells which."""
    if not labels[0].dtype.names:
        raise InputError("A detector's labels are its objects. Give them as a COCO .json file.")
    sides = [_picture_sides(case.sample.load()) for case in cases]

    def read(frame: str, order: list[int], numbering: str, count: int) -> list[Array]:
        return [
            np.c_[x["picture"], _framed(x, side, frame)[:, order], x[numbering], x["crowd"]]
            for x, side in zip(labels[:count], sides, strict=False)
        ]

    answers = [measure.answers(case.expected.load()) for case in cases[: LOOKED_AT // 4]]

    def score(way: tuple[str, list[int], str]) -> float:
        return measure.score(list(map(measure.mark, answers, read(*way, len(answers)))))

    frames = "stretched", "shares", "original", "letterbox", "padded", "cropped"
    ways = itertools.product(frames, ([0, 1, 2, 3], [1, 0, 3, 2]), ("id", "place", "named"))
    return read(*max(ways, key=score), len(cases))


def _picture_sides(feed: Feed) -> Array:
    """Width and height."""
    shape = max(feed.values(), key=lambda x: x.size).shape
    return np.array((1, 1) if len(shape) < 3 else shape[-2:-4:-1] if shape[-1] <= 4 else shape[:-3:-1])


def _framed(objects: Array, sides: Array, frame: str) -> Array:
    corners, size, sides = objects["corners"], np.tile(objects["size"], 2), np.tile(sides, 2)
    if frame in ("stretched", "shares", "original"):
        return corners * {"stretched": sides / size, "shares": 1 / size, "original": 1}[frame]
    scale = (np.max if frame == "cropped" else np.min)(sides / size, axis=1, keepdims=True)
    return corners * scale + (sides - size * scale) / 2 * (frame != "padded")
