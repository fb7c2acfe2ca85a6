"""The record of a run, and the commit."""

from __future__ import annotations

import platform
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np

from dpca import report
from dpca.dest.manifest import put, put_each
from dpca.dest.records import HISTORY, MANIFEST, MODEL, RUN, Manifest, RunRecord
from dpca.dest.report_rows import RunningTotals, rows_of
from dpca.dest.version import Version
from dpca.extras import imported
from dpca.fs.packing import pack
from dpca.model import Projection
from dpca.model.files import to_bytes
from dpca.runs import erasure
from dpca.runs.decide import Decision
from dpca.runs.job import Run
from dpca.runs.moving import whereabouts
from dpca.runs.project import Projected
from dpca.settings import WriteSettings
from dpca.version import __version__


def publish(run: Run, decision: Decision, projected: Projected, **facts: Any) -> Version:
    """Complete the draft and commit it. `facts` join the record."""
    facts |= {"reason": decision.reason, "seconds": dict(run.seconds)}
    return run.stage("Publish", partial(_publish, run, decision.settings, projected, facts))


def _publish(
    run: Run, settings: WriteSettings, projected: Projected, facts: dict[str, Any]
) -> Version:
    draft = projected.draft
    base = projected.base
    source = run.source
    model = projected.model
    if not draft.files:  # a retry must not rewrite what may be committed already
        files = projected.written.files | projected.writer.finish(source.rows)
        records = {} if base else {MODEL: to_bytes(model)}
        history = projected.history
        absent = _absent_levels(projected)
        shown_model = erasure.without_levels(model, absent)
        facts = facts | (_of_all_rows(history, shown_model, source.carried) if history else {})
        facts = _record(run, settings, projected) | facts
        for name in facts.keys() & {"drift", "drift_before_refit"}:
            facts[name] = erasure.censored(facts[name], shown_model)
        if absent:
            facts["absent_levels"] = absent
        table = None
        if projected.writer.FORMAT == "delta":
            table = imported("runs.tabling:draft_commit")(run, projected)
            facts["scores"]["table_version"] = table.version
        record = RunRecord.model_validate(facts)
        if history:
            sample = rows_of(history.report_rows.sample, source.carried, history.shown or [])
            records[HISTORY] = pack(history)
            records["report.html"] = report.render(shown_model, record.plain(), sample)
        order = [*files, *([table.commit] if table else [])]
        files |= put_each(draft.folder, records | {RUN: record.to_bytes()})
        order += [*records, RUN, MANIFEST]
        every = (base.manifest.files if base else {}) | (table.kept if table else {}) | files
        manifest = Manifest(
            files=every,
            source=list(map(list, run.snapshot)),
            **({"pieces": table.pieces, "table_schema": table.schema} if table else {}),
        )
        put(draft.folder, MANIFEST, manifest.to_bytes(indent=None))
        draft.files = order
    summaries = run.passes.worth_keeping if projected.action == "fit" else None
    if summaries is None and settings.keep_versions == 1 and not draft.is_append:
        summaries = set()  # some are sums over rows that are gone
    commit = run.dest.commit_for(draft.version, source.rows, settings.keep_versions)
    run.dest.commit(draft, commit, summaries)
    if settings.keep_versions == 1:
        run.dest.erase_traces()
    return run.ended(projected.action, replace(Version.open(run.dest.location), is_new=True))


def _absent_levels(projected: Projected) -> list[int]:
    tally = projected.written.tally
    if projected.action == "fit" or projected.history is None:
        return []
    return erasure.absent_levels(
        projected.model, set(tally.levels if tally else ()), projected.base
    )


def _record(run: Run, settings: WriteSettings, projected: Projected) -> dict[str, Any]:
    source = run.source
    model = projected.model
    writer = projected.writer
    passes = run.passes
    counts: dict[str, Any] = {}
    if tally := projected.written.tally:
        unseen = {
            name: rows for name, rows in zip(model.categories, tally.unseen, strict=True) if rows
        }
        counts = {"unseen_levels": unseen} if unseen else {}
        counts |= {"anomalous": tally.flagged} if getattr(settings, "anomaly", False) else {}
        counts |= {"clipped": tally.clipped} if writer.outputs[0].dtype == np.int8 else {}
    return {
        **counts,
        "version": projected.draft.version,
        "action": projected.action,
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
        "source": {
            "location": source.label,
            "fingerprint": source.fingerprint,
            "meaning": source.meaning,
            "rows": source.rows,
            "features": model.n_features,
            "dtype": source.dtype.name,
            "carried": source.carried_names,
            "set_aside": dict(source.set_aside),
            "version": source.version,
            **whereabouts(source),
        },
        "settings": settings.public(),
        "model": model.id,
        "solver": model.solver,
        "solver_reason": model.solver_reason,
        "precision": model.precision,
        "passes": passes.count,
        "rows_read": {name: passes.rows_read[name] for name in ("fit", "scores")},
        "scores": {
            "name": writer.stem,
            "format": writer.FORMAT,
            "rows": source.rows,
            "rows_added": projected.written.rows,
            "components": model.n_components,
            "dtype": writer.outputs[0].dtype.name,
            "piece_rows": writer.piece_rows,
            "vector_column": writer.vector_column,
        },
        "drift": projected.drift,
        "fit": None,
        "change": None,
        "libraries": {
            "dpca": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("numpy", "dask", "zarr", "pyarrow")},
        },
    }


def _of_all_rows(history: RunningTotals, model: Projection, carried: Any) -> dict[str, Any]:
    return {
        "missing": {
            "values": history.gaps,
            "rows_dropped": history.dropped,
            "absent_chunks": history.absent_chunks,
            "empty_columns": model.features.names_where(model.empty),
        },
        "constant_columns": model.features.names_where(model.constant),
        "worst_rows": {
            "squared_error": rows_of(history.report_rows.by_error, carried, history.shown or []),
            "t_squared": rows_of(history.report_rows.by_distance, carried, history.shown or []),
        },
    }
