"""A model of log time: fitting it, storing it as text, and predicting with it."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from moeyard.select.features import Engine
from moeyard.select.files import UnusableFileError, read_document, write_document
from moeyard.select.spec import ModelSpec, encoding_accepted

ROUNDS = 300
_PARAMETERS = {
    "objective": "regression",
    "learning_rate": 0.1,
    "num_leaves": 31,
    "min_data_in_leaf": 5,
    "min_data_in_bin": 1,
    "min_data_per_group": 5,
    "deterministic": True,
    "force_row_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}


@dataclass(frozen=True)
class Model:
    spec: ModelSpec
    kinds: list[str]  # of problem that it was trained on; it serves no others
    families: list[str]  # of shape that it was trained on, which a fair evaluation leaves out
    booster: Any

    def predict_us(self, features: np.ndarray) -> np.ndarray:
        return np.exp(self.booster.predict(features, num_threads=1))


def file_name(engine: Engine, backend: str, arch: str) -> str:
    return f"{engine.name}-{backend}-{arch}.json"


def fit(
    engine: Engine, features: np.ndarray, times_us: np.ndarray, rounds: int, start: Model | None = None
) -> Any:
    """The trees of `start`, if any, and `rounds` more."""
    lightgbm = _lightgbm()
    data = lightgbm.Dataset(
        features,
        np.log(times_us),
        feature_name=list(engine.feature_names),
        categorical_feature=engine.categories,
        free_raw_data=False,
    )
    return lightgbm.train(_PARAMETERS, data, rounds, init_model=start.booster if start else None)


def save(model: Model, path: Path) -> None:
    body = {
        "spec": dataclasses.asdict(model.spec),
        "kinds": model.kinds,
        "families": model.families,
        "trees": model.booster.model_to_string().split("\n"),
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
    return Model(spec, kinds, families, booster)


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()


def _lightgbm() -> ModuleType:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise RuntimeError(f"models need the lightgbm package, which did not load ({error})") from None
    return lightgbm
