"""The manual's examples run, and give what it says."""

import re

import pytest
from helpers import ROOT, rows
from numpy.testing import assert_allclose

import dpca
from dpca.settings import ReconstructSettings, Settings


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    ("number", "outcome"),
    [
        *enumerate(
            [
                "accuracy > 0.95",
                "agreement > 0.6",
                "r2_components > 0.6 > r2_sensors",
                "error_after < 0.55 * error_before",
                "recall > 0.7",
            ],
            start=1,
        )
    ],
)
def test_recipes(number, outcome):
    blocks, names = python_blocks("docs/recipes.md"), {}
    exec(blocks[0] + blocks[number], names)
    assert eval(outcome, names)


@pytest.mark.parametrize("whiten", [False, True])
def test_numpy_alone_serves_a_model(whiten):
    x = rows()
    model = dpca.fit(x, "model.npz", standardize=True, whiten=whiten)
    (lines,) = [block for block in python_blocks("docs/format.md") if "np.load" in block]
    exec(lines, names := {"x": x})
    assert_allclose(names["scores"], model.transform(x), atol=1e-12)


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    for name in {*Settings.model_fields, *ReconstructSettings.model_fields}:
        assert f"| `{name}`" in page


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
