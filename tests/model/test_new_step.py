"""A step that is only a formula is run by dpca and by every export, or refused by name."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from helpers import rows
from numpy.testing import assert_allclose

import dpca
from dpca.model import steps

onnxruntime.disable_telemetry_events()

X = rows(400, 5) - rows(400, 5).mean(axis=0)
FORMULAS = {
    "clipped": lambda x: np.clip(x, -0.5, 0.5),
    "capped": lambda x: np.clip(x, None, 0.5),
    "floored": lambda x: np.clip(x, -0.5, None),
    "signed root": lambda x: np.sign(x) * np.sqrt(np.abs(x)),
    "shifted unless zero": lambda x: np.where(np.rint(x) != 0, x + 1, x),
}


@pytest.fixture
def use(monkeypatch):
    """Put a step with another formula behind the setting log1p."""

    def use(formula):
        @dataclass(frozen=True)
        class Toy(steps.Step):
            title = "toy"

            def formula(self, x):
                return formula(x)

        monkeypatch.setattr(steps, "SignedLog", Toy)

    return use


@pytest.mark.parametrize("name", FORMULAS)
def test_every_export_follows_the_formula(use, name):
    use(FORMULAS[name])
    model = dpca.fit(X, log1p=True, components=3)
    centred = FORMULAS[name](X) - FORMULAS[name](X).mean(axis=0)
    u, s, _ = np.linalg.svd(centred, full_matrices=False)
    scores = model.transform(X)
    assert_allclose(np.abs(scores), np.abs(u * s)[:, :3], atol=1e-9)
    assert dpca.inspect(model)["steps"] == ["toy"]

    assert_allclose(model.to_sklearn().transform(X), scores, atol=1e-9)
    dpca.export(model, "m.onnx")
    (by_onnx,) = onnxruntime.InferenceSession("m.onnx").run(None, {"features": X})
    assert_allclose(by_onnx, scores, atol=1e-9)
    with pytest.raises(dpca.InputError, match="toy"):
        dpca.export(model, "m.faiss")


@pytest.mark.parametrize(
    ("formula", "message"),
    [(np.arcsinh, "needs arcsinh, which"), (lambda x: np.clip(x, a_min=0, a_max=1), "keywords")],
)
def test_onnx_names_what_it_cannot_follow(use, formula, message):
    use(formula)
    with pytest.raises(dpca.InputError, match=message):
        dpca.export(dpca.fit(X, log1p=True), "m.onnx")


def test_it_does_not_hide_an_infinite_value(use):
    use(FORMULAS["clipped"])
    x = X.copy()
    x[7, 2] = np.inf
    with pytest.raises(dpca.InputError, match="row 7"):
        dpca.fit(x, log1p=True)


@pytest.mark.parametrize("at_first", [True, False])
def test_partial_fit_refuses_a_change_of_it(use, at_first):
    use(FORMULAS["clipped"])
    pca = dpca.PCA(2, log1p=at_first).partial_fit(X[:200])
    with pytest.raises(dpca.InputError, match="toy has changed"):
        pca.set_params(log1p=not at_first).partial_fit(X[200:])
