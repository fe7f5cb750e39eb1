"""scikit-learn's, xgboost's and LightGBM's models, fitted to made-up rows, by skl2onnx and onnxmltools."""

from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxmltools
import skl2onnx
from lightgbm import LGBMClassifier, LGBMRegressor
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import ensemble, linear_model, svm
from sklearn.base import clone, is_classifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, StandardScaler
from xgboost import XGBClassifier, XGBRegressor

from benchmarks.models import Call

_SMALL = {
    "forest": ensemble.RandomForestClassifier(10, random_state=0),
    "boosting": ensemble.GradientBoostingClassifier(n_estimators=10),
    "histograms": ensemble.HistGradientBoostingClassifier(max_iter=5),
    "logistic": make_pipeline(StandardScaler(), linear_model.LogisticRegression()),
    "svm": make_pipeline(Normalizer(), svm.SVC()),
    "xgboost": XGBClassifier(n_estimators=10),
    "lightgbm": LGBMClassifier(n_estimators=10, verbose=-1),
    "forest_regressor": ensemble.RandomForestRegressor(10, random_state=0),
    "ridge_regressor": linear_model.Ridge(),
    "svm_regressor": svm.SVR(),
    "xgboost_regressor": XGBRegressor(n_estimators=10),
    "lightgbm_regressor": LGBMRegressor(n_estimators=10, verbose=-1),
}
_LABELS = {"two": np.array([0, 1]), "four": np.arange(4), "text": np.array(["low", "middle", "high"])}


def forest(path: Path) -> None:
    """With an odd number of trees no vote is tied, which onnxruntime would decide by its number of threads."""
    _export(path, ensemble.RandomForestClassifier(101, random_state=0), _LABELS["two"], 5000, zipmap=False)


def boosted(path: Path) -> None:
    _export(path, XGBClassifier(n_estimators=300, max_depth=6), _LABELS["two"], 5000)


def of_each_kind(path: Path) -> None:
    path.mkdir()
    for (name, model), (kind, labels) in product(_SMALL.items(), _LABELS.items()):
        if kind == "two" or (is_classifier(model) and (name, kind) != ("xgboost", "text")):
            _export(path / f"rows_{name}_{kind}.onnx", clone(model), labels, 300)


def _export(path: Path, model: Any, labels: np.ndarray, rows: int, **options: bool) -> None:
    x = Call(path.name, rows).inputs(seed=1)["X"]
    y = x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + x[:, 3:8].sum(1) / 2 + np.random.default_rng(0).normal(0, 0.5, rows)
    model.fit(x, labels[y.argsort().argsort() * len(labels) // rows] if is_classifier(model) else y)
    if (library := type(model).__module__.partition(".")[0]) != "sklearn":
        convert = getattr(onnxmltools, f"convert_{library}")
        onnx.save(convert(model, initial_types=[("X", FloatTensorType([None, x.shape[1]]))]), path)
    else:
        onnx.save(skl2onnx.to_onnx(model, x[:1], options=options or None), path)
