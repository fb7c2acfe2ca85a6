"""Draws docs/benchmarks.svg from the first table of docs/benchmarks.md. Needs matplotlib."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"

table = re.search(r"(^\|.*\n)+", (DOCS / "benchmarks.md").read_text(), re.MULTILINE)[0]
rows = [[cell.strip(" *`") for cell in line.split("|")[1:4]] for line in table.splitlines()[2:]]
colours = ["#2f6db5" if name.startswith("dpca") else "#c3cad4" for name, *_ in rows]

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dpca", "font.size": 10})
figure, panels = plt.subplots(1, 2, figsize=(9, 2.9), sharey=True, layout="constrained")
for column, (panel, title) in enumerate(
    zip(panels, ["Seconds", "Peak memory, GB"], strict=True), 1
):
    bars = panel.barh(
        [row[0] for row in rows], [float(row[column] or 0) for row in rows], color=colours
    )
    panel.bar_label(bars, [row[column] for row in rows], padding=3)
    panel.set_title(title, loc="left")
    panel.set_xticks([])
    panel.margins(x=0.15)
    panel.tick_params(left=False)
    panel.spines[:].set_visible(False)
panels[0].invert_yaxis()
figure.savefig(DOCS / "benchmarks.svg", metadata={"Date": None, "Creator": None})
