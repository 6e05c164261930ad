"""A model of log time: fitting it, storing it as text, and predicting with it."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from moeyard.select.features import Engine
from moeyard.select.files import UnusableFileError, read_document, write_document
from moeyard.select.spec import ModelSpec, encoding_accepted

ROUNDS = 387
_PARAMETERS = {
    "objective": "regression",
    "learning_rate": 0.14,
    "num_leaves": 48,
    "lambda_l2": 3,
    "min_data_in_leaf": 20,
    "min_data_in_bin": 1,
    "min_data_per_group": 5,
    "feature_fraction": 0.5,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_row_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}
_LEVEL_PARAMETERS = _PARAMETERS | {
    "learning_rate": 0.5,
    "num_leaves": 8,
    "lambda_l2": 0,
    "min_data_in_leaf": 2,
    "feature_fraction": 1,
}
_ROUNDS_PER_LEVEL_ROUND = 9
# After so many trees, keep so many candidates, and also so many of each outlook's best.
_SIEVES = ((20, 12, 2), (80, 4, 1))
# Half of LightGBM's text, which it needs neither to predict nor to add trees.
_STATISTICS = ("tree_sizes=", "split_gain=", "leaf_weight=", "leaf_count=", "internal_")
_CAUTION = 16  # the power of the mean over outlooks; so high, the worst of them nearly decides


class Outlooks(NamedTuple):
    """The candidates' features, under each of a few guesses at something that the host cannot know."""

    weights: Sequence[float]  # which add up to 1
    features: np.ndarray  # [outlook, candidate, feature]


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    kinds: list[str]  # of problem that it was trained on; it serves no others
    families: list[str]  # of shape that it was trained on, which a fair evaluation leaves out
    booster: Any
    columns: list[int]  # of the engine's features. A model from an earlier release knows only some

    def predict_us(self, features: np.ndarray, first_tree: int = 0, trees: int | None = None) -> np.ndarray:
        """For rows of features along the last axis. Some of the trees give their factor of the time."""
        rows = features.reshape(-1, features.shape[-1])
        if len(self.columns) < rows.shape[1]:
            rows = rows[:, self.columns]
        logs = self.booster.predict(rows, start_iteration=first_tree, num_iteration=trees, num_threads=1)
        return np.exp(logs).reshape(features.shape[:-1])

    def hedged_us(self, outlooks: Outlooks) -> np.ndarray:
        return _hedged(outlooks.weights, self.predict_us(outlooks.features))

    def fastest(self, outlooks: Outlooks, among: Sequence[int] | None = None) -> int:
        """The candidate with the least hedged time. To save time, the first trees rule out the slow ones."""
        weights, features = outlooks
        rows = np.arange(features.shape[1]) if among is None else np.array(among)
        times, used = np.ones((len(weights), len(rows))), 0
        for trees, most, most_of_each in _SIEVES:
            if len(rows) > most + most_of_each and trees < self.booster.num_trees():
                times *= self.predict_us(features[:, rows], used, trees - used)
                likely = _hedged(weights, times).argsort(kind="stable")[:most]
                best_of_each = times.argsort(kind="stable")[:, :most_of_each]
                kept = sorted({*likely.tolist(), *best_of_each.ravel().tolist()})
                rows, times, used = rows[kept], times[:, kept], trees
        return int(rows[_hedged(weights, times * self.predict_us(features[:, rows], used)).argmin()])


def _hedged(weights: Sequence[float], times: np.ndarray) -> np.ndarray:
    """One time for each candidate, which favours those that are near the best in every outlook."""
    if len(weights) == 1:
        return times[0]
    shares, least = np.array(weights)[:, None], times.min(axis=1, keepdims=True)
    return (shares * least).sum() * (shares * (times / least) ** _CAUTION).sum(axis=0) ** (1 / _CAUTION)


def file_name(engine: Engine, backend: str, arch: str) -> str:
    return f"{engine.name}-{backend}-{arch}.json"


def fit(
    engine: Engine,
    features: Sequence[np.ndarray],
    times_us: Sequence[np.ndarray],
    rounds: int,
    start: Model | None = None,
) -> Any:
    """The trees of `start`, if any, and `rounds` more. The sequences have an entry for each shape.

    Shapes differ far more than one shape's candidates do, but only the latter decides a choice. So most
    trees learn that, above all among the fast candidates, and the last few add each shape's level.
    """
    lightgbm, booster = _lightgbm(), start.booster if start else None
    names = start.spec.feature_names if start else list(engine.feature_names)
    features = [rows[:, start.columns] for rows in features] if start else features
    all_rows, logs = np.concatenate(features), np.log(np.concatenate(times_us))
    weights = np.concatenate([(times.min() / times) ** 1.5 for times in times_us])
    shape_of_row = np.repeat(np.arange(len(features)), [*map(len, features)])

    def missing_levels(predicted: np.ndarray) -> np.ndarray:
        return np.bincount(shape_of_row, weights * (logs - predicted)) / np.bincount(shape_of_row, weights)

    def error_within_shapes(predicted: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        return weights * (predicted + missing_levels(predicted)[shape_of_row] - logs), weights

    def trained(parameters: Any, count: int, rows: np.ndarray, labels: np.ndarray) -> Any:
        categories = [name for name in engine.categories if name in names]
        data = lightgbm.Dataset(
            rows, labels, feature_name=names, categorical_feature=categories, free_raw_data=False
        )
        return lightgbm.train(parameters, data, count, init_model=booster)

    level_rounds = rounds // _ROUNDS_PER_LEVEL_ROUND
    # LightGBM refuses an objective of ours if no feature varies.
    objective = "regression" if (all_rows == all_rows[0]).all() else error_within_shapes
    booster = trained(_PARAMETERS | {"objective": objective}, rounds - level_rounds, all_rows, logs)
    if not level_rounds:
        return booster
    # These trees see nothing in which two candidates differ, so they change no choice.
    is_shared = np.all([(rows == rows[0]).all(axis=0) for rows in features], axis=0)
    shapes = np.array([rows[0] for rows in features]) * is_shared
    labels = booster.predict(shapes, num_threads=1) + missing_levels(booster.predict(all_rows, num_threads=1))
    return trained(_LEVEL_PARAMETERS, level_rounds, shapes, labels)


def save(model: Model, path: Path) -> None:
    lines = model.booster.model_to_string().split("\n")
    body = {
        "spec": dataclasses.asdict(model.spec),
        "kinds": model.kinds,
        "families": model.families,
        "trees": [line for line in lines if not line.startswith(_STATISTICS)],
    }
    write_document(path, "model", {"sha256": _digest(body)} | body)


def load(path: Path, engine: Engine, backend: str, arch: str) -> Model:
    """The one way in, for prediction and for a warm start alike."""
    body = read_document(path, "model")
    # LightGBM can end the process on damaged trees, so it never sees any.
    if body.pop("sha256", None) != _digest(body):
        raise UnusableFileError(path, "it does not match its checksum")
    try:
        spec = ModelSpec(**body["spec"])
        kinds, families, trees = body["kinds"], body["families"], "\n".join(body["trees"])
    except (KeyError, TypeError) as error:
        raise UnusableFileError(path, f"its fields are not a model's ({error})") from None
    if not (verdict := encoding_accepted(spec, engine, arch)):
        raise UnusableFileError(path, str(verdict.objection))
    if spec.backend != backend:
        raise UnusableFileError(path, f"it is for the {spec.backend} backend, not {backend}")
    try:
        booster = _lightgbm().Booster(model_str=trees)
    except Exception as error:  # LightGBM's own error derives from nothing narrower
        raise UnusableFileError(path, str(error)) from None
    return Model(spec, kinds, families, booster, spec.columns_in(engine))


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _lightgbm() -> ModuleType:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise RuntimeError(f"models need the lightgbm package, which did not load ({error})") from None
    return lightgbm
