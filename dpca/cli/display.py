"""What the command prints. Results go to standard output, progress to standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import dpca
from dpca.cli import startup
from dpca.cli.flags import as_flags
from dpca.errors import byte_size, counted, listed
from dpca.monitor import Monitor, throttled
from dpca.secrets import redact_url

if TYPE_CHECKING:
    from dpca.model import Model
    from dpca.result import Result

_LINE_SECONDS = 10
_TABLE_ROWS = 30
_HISTORY_COLUMNS = (
    "started (UTC)",
    "outcome",
    "seconds",
    "source rows",
    "version",
    "model",
    "source version",
)


def printable(text: str) -> str:
    """Spell keywords as flags, and escape what a terminal would obey in users' names."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in as_flags(text))


def _say(*lines: str) -> None:
    print("\n".join(map(printable, lines)))


class Display(Monitor):
    """This shows progress as bars on a terminal, and as plain lines anywhere else."""

    def note(self, text: str) -> None:
        print(printable(text), file=sys.stderr)

    warn = note

    @contextmanager
    def progress(
        self, label: str, total: int, unit: str = "rows"
    ) -> Iterator[Callable[[int], None]]:
        startup.end()
        if not total:
            self.note(f"{label}: already done, so no {unit} are read.")
            yield lambda amount: None
            return
        with (_bar if sys.stderr.isatty() else self._lines)(label, total, unit) as advance:
            yield advance

    @contextmanager
    def _lines(self, label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
        began = time.monotonic()
        yield throttled(total, unit, _LINE_SECONDS, lambda _, text: self.note(f"{label}: {text}"))
        self.note(f"{label}: {total:,} {unit} in {time.monotonic() - began:.1f} s")


@contextmanager
def _bar(label: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

    columns = (
        f"{label:<11}",
        BarColumn(),
        TaskProgressColumn(),
        "{task.fields[rate]}",
        TimeRemainingColumn(elapsed_when_finished=True),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, rate="")
        began = time.monotonic()

        def advance(amount: int) -> None:
            rate = (bar.tasks[0].completed + amount) / max(time.monotonic() - began, 1e-6)
            bar.update(task, advance=amount, rate=f"{rate:,.0f} {unit}/s")

        yield advance


def _table(components: Sequence[Mapping[str, Any]], *, full: bool) -> None:
    """Print a line for each component: if `full`, for all, and with their leading features."""
    heading = f"{'component':<9}  {'variance':>12}  contribution  cumulative"
    lines = [f"{heading}  leading features (correlation)" if full else heading]
    for row in components:
        line = (
            f"{row['name']:<9}  {row['variance']:>12.6g}  {row['contribution']:>12.2%}  "
            f"{row['cumulative']:>10.2%}"
        )
        if full:
            leading = list(row["leading"].items())[:3]
            line += "  " + ", ".join(f"{name} ({loading:+.2f})" for name, loading in leading)
        lines.append(line)
    if not full and len(components) > _TABLE_ROWS:
        lines[_TABLE_ROWS // 2 + 1 : -2] = ["..."]
    _say("", *lines, "")


def _grid(heading: list[str], rows: list[list[Any]]) -> None:
    """Print a table, with its first column flush left and the others flush right."""
    cells = [[printable(str(cell))[:40] for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in cells
    )
    _say(*lines, "")


def _model(facts: Mapping[str, Any], *, full: bool = False) -> None:
    """Print the components, and how they were fitted, from the facts of `dpca.inspect`."""
    components = facts["components"]
    _table(components, full=full)
    steps = [title for title in facts["steps"] if title != "cosine"]
    options = "".join(
        f", {word}"
        for applies, word in (
            (facts["fit_where"], f"where {facts['fit_where']}"),
            (facts["weights"], f"weighted by {facts['weights']}"),
            (steps, f"after {' and '.join(steps)}"),
            (facts["cosine"], "of unit length"),
            (not facts["center"], "not centred"),
            (facts["standardize"], "standardized"),
            (facts["whiten"], "whitened"),
        )
        if applies
    )
    _say(
        f"Kept {counted(len(components), 'component')} of {counted(facts['features'], 'feature')}: "
        f"{components[-1]['cumulative']:.2%} of the variance of {facts['rows_fitted']:,} "
        f"rows{options}.",
        f"Solver: {facts['solver']}, because {facts['solver_reason']}.",
    )
    if facts["dtype"] == "int8":
        _say(f"A score of 1 in int8 stands for {facts['int8_scale']:.6g}.")
    if found := facts["recall"]:
        from dpca.model.messages import of_recall

        _say("")
        _grid(
            ["components", "bytes a row", "recall"],
            [
                [p["components"], p["bytes"], f"{p['recall']:.3f} ± {p['uncertainty']:.3f}"]
                for p in found["curve"]
            ],
        )
        _say(of_recall(found, len(components)))


def _run(run: Mapping[str, Any], recall: Mapping[str, Any] | None) -> None:
    """Print what run.json says of the check, the gaps, the flags and the drift."""
    from dpca.model import messages

    if (error := run["checks"].get("variance_error")) is not None:
        _say(f"Checked: the scores' variances are within {max(error, 1e-16):.0e} of the model's.")
    if population := (run["fit"] or {}).get("population"):
        _say(
            f"That was a sample. Of all the {population['rows']:,} rows that it was drawn from, "
            f"the model retains {population['retained']:.2%} of the variance."
        )
    if unseen := run.get("unseen_levels"):
        _say(messages.of_unseen(unseen))
    if clipped := run.get("clipped"):
        _say(messages.of_clipping(clipped))
    scores = run["scores"]
    if recall and (recall["dtype"] != scores["dtype"] or scores["rows"] > 2 * recall["rows"]):
        _say(
            f"That recall is for {recall['rows']:,} rows as {recall['dtype']}, and does not cover "
            f"these {scores['rows']:,} as {scores['dtype']}. A new fit measures it again."
        )
    if (flagged := run.get("anomalous")) is not None:
        rows = run["scores"]["rows_added"]
        _say(f"Anomalous: {flagged:,} of {counted(rows, 'row')} ({flagged / rows:.2%}).")
    missing = run["missing"]
    if missing["values"] or missing["absent_chunks"]:
        fate = f"{counted(missing['rows_dropped'], 'row')} left out, with NaN scores"
        if run["settings"]["missing"] == "mean":
            filled = "filled with the column means"
            if run["settings"].get("categorical"):
                filled += ", or in a category with the level (missing)"
            fate = f"{filled}, but for {fate}" if missing["rows_dropped"] else filled
        _say(
            f"Missing: {counted(missing['values'], 'value')}, "
            f"{counted(missing['absent_chunks'], 'absent chunk')}; {fate}."
        )
    if change := run["change"]:
        _say(messages.of_turning(change))
    if run["drift"]:
        _say(run["drift"]["verdict"])


def result(found: Result) -> None:
    """Print the summary of a run."""
    from dpca.result import version_of

    published = version_of(found)
    if published.stem == "scores":
        facts = dpca.inspect(found.model)
        _model(facts)
        _run(published.run, facts["recall"])
        _say(f"Report: {published.location / 'report.html'}")
    values = str(published.values_location)
    opener = published.format.open_hint
    _say(
        f"Results: {published.location} ({counted(published.rows, 'row')})",
        f"Open them: dpca.open({str(published.location.parent)!r}).{published.stem}  or  "
        f"{opener}({values!r})",
    )


def fitted(model: Model, path: str) -> None:
    _model(dpca.inspect(model))
    _say(f"Model: {redact_url(path)}", f"Open it: dpca.load_model({redact_url(path)!r})")


def exported(path: str, held: str, model: str) -> None:
    _say(f"Exported the {held}: {redact_url(path)}")
    if held == "model":
        opening = "onnxruntime.InferenceSession"
        if path.lower().endswith(".faiss"):
            is_index = dpca.load_model(model).cosine
            opening = "faiss.read_index" if is_index else "faiss.read_VectorTransform"
        _say(f"Open it: {opening}({redact_url(path)!r})")


def inspection(facts: Mapping[str, Any]) -> None:
    _model(facts, full=True)
    for remark in facts["remarks"]:
        _say(remark)
    if limits := facts["limits"]:
        _say(f"A row is anomalous above t2 {limits['t2']:.4g} or spe {limits['spe']:.4g}.")
    more = f"more than {len(facts['components'])}"
    needed = (f"{count or more} for {level}" for level, count in facts["components_needed"].items())
    _say(f"Components needed: {', '.join(needed)}.", "", "After varimax rotation:")
    factors = [f"factor{i + 1}" for i in range(len(facts["factors"][0]["loadings"]))]
    _grid(
        ["feature", *factors, "communality"],
        [
            [r["feature"], *(f"{v:+.2f}" for v in r["loadings"]), f"{r['communality']:.0%}"]
            for r in facts["factors"]
        ]
        + [["share of the variance", *(f"{v:.1%}" for v in facts["factor_contributions"]), ""]],
    )
    if run := facts.get("run"):
        for key, worst in run.get("worst_rows", {}).items():
            names = list(worst[0]["carried"])[:3] if worst else []
            _say(f"Rows that fit worst, by {key.replace('_', ' ').replace('t s', 'T s')}:")
            _grid(
                ["row", *names, key],
                [[r["row"], *map(r["carried"].get, names), f"{r[key]:.4g}"] for r in worst],
            )
        if "missing" in run:
            _run(run, facts["recall"])
        _say(
            f"Version {facts['version']}: {counted(run['scores']['rows'], 'row')} of "
            f"{run['source']['location']}, written {run['finished']}.",
            f"Versions, newest first: {listed(facts['versions'][::-1], 20)}",
        )
        if facts["pinned"]:
            _say(f"Pinned: {facts['pinned']}")


def history(lines: Sequence[Mapping[str, Any]]) -> None:
    row = "{:<19}  {:<11}  {:>7}  {:>13}  {:<7}  {:<8}  {}".format
    _say(row(*_HISTORY_COLUMNS))
    for line in lines:
        seconds = line["seconds"]
        rows = line["source_rows"]
        source_version = line["source_version"]
        cells = (
            line["started"][:19].replace("T", " "),
            line["outcome"],
            "" if seconds is None else f"{seconds:.1f}",
            "" if rows is None else f"{rows:,}",
            line["version"] or "",
            (line["model"] or "")[:8],
            "" if source_version is None else source_version,
        )
        why = filter(None, (line["reason"], line["verdict"]))
        _say(row(*cells).rstrip(), *(f"    {text}" for text in why))


def pin(current: Result) -> None:
    from dpca.result import version_of

    dest = version_of(current).location.parent
    _say(
        f"{current.version} is current in {dest}, with {counted(current.rows, 'row')}.",
        f"Its model is pinned: runs go on with it, and do not refit, until: dpca unpin {dest}"
        if current.pinned
        else "Nothing is pinned, so runs refit as their settings say.",
    )


def plan(facts: Mapping[str, Any]) -> None:
    decodes = "once"
    if facts["decodes_per_pass"] > 1:
        decodes = f"up to {facts['decodes_per_pass']} times, to fit the budget"
    if facts["restaged"]:
        decodes += ", from a temporary uncompressed copy in shorter chunks"
    if "action" in facts:
        _say(f"Action: {facts['action']}. {facts['reason']}")
    if facts["solver"]:
        _say(f"Solver: {facts['solver']}, because {facts['solver_reason']}.")
    if not facts["passes"]:
        return
    _say(
        f"Passes: {facts['passes']} expected, the last to project. More if accuracy demands them.",
        f"Blocks: {facts['blocks']:,}, read {facts['batch_rows']:,} rows at a time. A pass "
        f"decodes each chunk {decodes}.",
        f"Memory: at most {byte_size(facts['worker_bytes'])} per worker, "
        f"{byte_size(facts['peak_bytes'])} in all with {counted(facts['workers'], 'worker')}.",
    )
