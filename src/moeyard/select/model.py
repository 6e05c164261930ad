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
from moeyard.select.spec import ModelSpec, why_incompatible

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
_SHAPE_TIME_PARAMETERS = _PARAMETERS | {
    "learning_rate": 0.5,
    "num_leaves": 8,
    "lambda_l2": 0,
    "min_data_in_leaf": 2,
    "feature_fraction": 1,
}
_SHAPE_TIME_SHARE = 9  # one tree in so many learns each shape's overall time
# Half of LightGBM's text, which it needs neither to predict nor to add trees.
_STATISTICS = ("tree_sizes=", "split_gain=", "leaf_weight=", "leaf_count=", "internal_")
_WORST_CASE_POWER = 16  # of the mean over scenarios; it is so high that the worst of them nearly decides


class _Pruning(NamedTuple):
    after_trees: int
    keep: int  # of the best candidates over all scenarios
    keep_of_each: int  # of each scenario's best, besides


_PRUNINGS = (_Pruning(20, keep=12, keep_of_each=2), _Pruning(80, keep=5, keep_of_each=1))


class Scenarios(NamedTuple):
    """The candidates' features, under each of a few guesses at what only the device knows."""

    weights: Sequence[float]  # which add up to 1
    features: np.ndarray  # [scenario, candidate, feature]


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

    def predict_over_scenarios_us(self, scenarios: Scenarios) -> np.ndarray:
        return _over_scenarios(scenarios.weights, self.predict_us(scenarios.features))

    def fastest(self, scenarios: Scenarios, among: Sequence[int] | None = None) -> int:
        """The candidate with the least time over the scenarios. The first trees rule out the slow ones."""
        weights, features = scenarios
        rows = np.arange(features.shape[1]) if among is None else np.array(among)
        times, used = np.ones((len(weights), len(rows))), 0
        for trees, keep, keep_of_each in _PRUNINGS:
            if len(rows) > keep + keep_of_each and trees < self.booster.num_trees():
                times *= self.predict_us(features[:, rows], used, trees - used)
                likely = _over_scenarios(weights, times).argsort(kind="stable")[:keep]
                best_of_each = times.argsort(kind="stable")[:, :keep_of_each]
                kept = sorted({*likely.tolist(), *best_of_each.ravel().tolist()})
                rows, times, used = rows[kept], times[:, kept], trees
        return int(rows[_over_scenarios(weights, times * self.predict_us(features[:, rows], used)).argmin()])


def _over_scenarios(weights: Sequence[float], times: np.ndarray) -> np.ndarray:
    """One time for each candidate, which favours those that are near the best in every scenario."""
    if len(weights) == 1:
        return times[0]
    shares, least = np.array(weights)[:, None], times.min(axis=1, keepdims=True)
    return (shares * least).sum() * (shares * (times / least) ** _WORST_CASE_POWER).sum(axis=0) ** (
        1 / _WORST_CASE_POWER
    )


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
    trees learn that, above all among the fast candidates, and the last few add each shape's own time.
    """
    lightgbm, booster = _lightgbm(), start.booster if start else None
    names = start.spec.feature_names if start else list(engine.feature_names)
    features = [rows[:, start.columns] for rows in features] if start else features
    all_rows, logs = np.concatenate(features), np.log(np.concatenate(times_us))
    weights = np.concatenate([(times.min() / times) ** 1.5 for times in times_us])
    shape_of_row = np.repeat(np.arange(len(features)), [*map(len, features)])

    def mean_error_of_shapes(predicted: np.ndarray) -> np.ndarray:
        return np.bincount(shape_of_row, weights * (logs - predicted)) / np.bincount(shape_of_row, weights)

    def error_within_shapes(predicted: np.ndarray, _: Any) -> tuple[np.ndarray, np.ndarray]:
        return weights * (predicted + mean_error_of_shapes(predicted)[shape_of_row] - logs), weights

    def trained(parameters: Any, count: int, rows: np.ndarray, labels: np.ndarray) -> Any:
        categories = [name for name in engine.categories if name in names]
        data = lightgbm.Dataset(
            rows, labels, feature_name=names, categorical_feature=categories, free_raw_data=False
        )
        return lightgbm.train(parameters, data, count, init_model=booster)

    shape_time_rounds = rounds // _SHAPE_TIME_SHARE
    # LightGBM refuses an objective of ours if no feature varies.
    objective = "regression" if (all_rows == all_rows[0]).all() else error_within_shapes
    booster = trained(_PARAMETERS | {"objective": objective}, rounds - shape_time_rounds, all_rows, logs)
    if not shape_time_rounds:
        return booster
    # These trees see nothing in which two candidates differ, so they change no choice.
    is_shared = np.all([(rows == rows[0]).all(axis=0) for rows in features], axis=0)
    shapes = np.array([rows[0] for rows in features]) * is_shared
    labels = booster.predict(shapes, num_threads=1) + mean_error_of_shapes(
        booster.predict(all_rows, num_threads=1)
    )
    return trained(_SHAPE_TIME_PARAMETERS, shape_time_rounds, shapes, labels)


def save(model: Model, path: Path) -> None:
    lines = model.booster.model_to_string().split("\n")
    body = {
        "spec": dataclasses.asdict(model.spec),
        "kinds": model.kinds,
        "families": model.families,
        "trees": [line for line in lines if not line.startswith(_STATISTICS)],
    }
    write_document(path, "model", {"sha256": _digest(body)} | body)


def restamp(path: Path, kernel_version: str) -> None:
    """Changes nothing else in the file, which `load` must have accepted."""
    body = read_document(path, "model")
    del body["sha256"]
    body["spec"]["kernel_version"] = kernel_version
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
    if reason := why_incompatible(spec, engine, arch):
        raise UnusableFileError(path, reason)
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
