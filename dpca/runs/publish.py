"""The end of a run: its records join the draft, and the draft is committed."""

from __future__ import annotations

import platform
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np

from dpca import report
from dpca.dest.manifest import put, put_each
from dpca.dest.records import HISTORY, MANIFEST, MODEL, RUN, FitRecord, Manifest, RunRecord
from dpca.dest.report_rows import RunningTotals, rows_of
from dpca.dest.version import Version
from dpca.drift.profile import turning
from dpca.fs.packing import pack
from dpca.model import Model
from dpca.model.files import to_bytes
from dpca.runs import erasure
from dpca.runs.changes import whereabouts
from dpca.runs.check import Checks
from dpca.runs.decide import Decision
from dpca.runs.draft import DraftVersion
from dpca.runs.fit import Fit
from dpca.runs.job import AnyJob
from dpca.settings import Settings
from dpca.version import __version__

_LIBRARIES = ("numpy", "dask", "zarr", "pyarrow")


def publish(
    job: AnyJob, decision: Decision, draft: DraftVersion, checks: Checks, fit: Fit | None = None
) -> Version:
    """Complete the draft and commit it. `fit` is there if its model is new."""
    facts: dict[str, Any] = {
        "reason": decision.reason,
        "seconds": dict(job.passes.meter.seconds),
        "checks": checks,
        "fit": _new_fit_record(job, draft, fit) if fit else _kept_fit_record(job, decision),
        "change": turning(decision.model, fit.model) if fit and decision.model else None,
    }
    if decision.drift_before_refit:
        facts["drift_before_refit"] = decision.drift_before_refit
    return job.passes.stage("Publish", partial(_publish, job, draft, facts))


def keep_current(job: AnyJob, decision: Decision) -> Version:
    """Publish nothing, but still delete what `keep_versions` does not keep."""
    current = job.previous
    assert current is not None
    if keep := job.settings.keep_versions:
        commit = job.dest.commit_for(current.version, current.rows, keep)
        job.dest.amend(commit)
        job.dest.drop_drafts()
        current = replace(current, versions=tuple(commit.versions))
        if keep == 1:
            job.dest.erase_traces()
    call = {
        "action": decision.action,
        "reason": decision.reason,
        "finished": _now(),
        "passes": job.passes.meter.passes,
        "rows_read": {"fit": 0, "scores": 0},
        "seconds": dict(job.passes.meter.seconds),
        "scores": current.run["scores"] | {"rows_added": 0},
    }
    return _ended(job, "up to date", replace(current, call=call))


def _publish(job: AnyJob, draft: DraftVersion, facts: dict[str, Any]) -> Version:
    if not draft.folder.names:  # a retry must not rewrite what may be committed already
        draft.folder.names = _complete(job, draft, facts)
    keep = job.settings.keep_versions
    summaries_to_keep = None  # all of them
    if draft.action == "fit":
        summaries_to_keep = job.passes.lasting_summaries
    elif keep == 1 and not draft.appended_to:
        summaries_to_keep = set()  # some are sums over rows that are gone
    commit = job.dest.commit_for(draft.folder.version, job.source.rows, keep)
    job.dest.commit(draft.folder, commit, summaries_to_keep)
    if keep == 1:
        job.dest.erase_traces()
    return _ended(job, draft.action, replace(Version.open(job.dest.location), is_new=True))


def _ended(job: AnyJob, outcome: str, current: Version) -> Version:
    """Tell the user and the run log how the run has ended, and forget any hold."""
    previous = job.previous
    if previous and previous.stem == "scores" and previous.record.model != current.record.model:
        job.say(
            f"The scores of {current.version} are in a new space, and cannot be compared with "
            f"those of {previous.version}: rebuild any index or model that rests on those."
        )
    if job.settings.keep_versions:
        _ = current.model  # it is read now, since the next run may delete this version
    job.dest.held_rows.keep_only(())
    return job.log.end(outcome, current)


def _complete(job: AnyJob, draft: DraftVersion, facts: dict[str, Any]) -> list[str]:
    """Write all that describes the results, and list the draft's files in their order."""
    folder = draft.folder.location
    results = draft.written.files | draft.writer.finish(job.source.rows)
    table_commit = job.format.draft_commit(
        draft.folder,
        draft.writer,
        draft.written,
        draft.reused_files,
        job.previous,
        table=job.dest.location / draft.writer.name,
    )
    facts = _run_facts(job, draft) | facts
    if table_commit:
        facts["scores"]["table_version"] = table_commit.number
    records = put_each(folder, _records(job, draft, facts))

    old_files = draft.appended_to.manifest.files if draft.appended_to else {}
    snapshot = [list(entry) for entry in job.passes.guard.snapshot]
    if table_commit is None:
        manifest = Manifest(files=old_files | results | records, source=snapshot)
        order = [*results, *records, MANIFEST]
    else:
        manifest = Manifest(
            files=old_files | table_commit.reused | results | records,
            source=snapshot,
            pieces=table_commit.pieces,
            table_schema=table_commit.schema,
        )
        order = [*results, table_commit.file, *records, MANIFEST]
    put(folder, MANIFEST, manifest.to_bytes(indent=None))
    return order


def _records(job: AnyJob, draft: DraftVersion, facts: dict[str, Any]) -> dict[str, bytes]:
    """Give the model, the running totals, the report and run.json, by their files' names."""
    totals = draft.totals
    absent_levels = _absent_levels(draft)
    shown_model = erasure.without_levels(draft.model, absent_levels)
    for name in facts.keys() & {"drift", "drift_before_refit"}:
        facts[name] = erasure.censored(facts[name], shown_model)
    if absent_levels:
        facts["absent_levels"] = absent_levels
    if totals:
        facts |= _facts_of_all_rows(totals, shown_model, job.source.carried)
    record = RunRecord.model_validate(facts)

    files = {}
    if not draft.appended_to:
        files[MODEL] = to_bytes(draft.model)
    if totals:
        sample = rows_of(totals.report_rows.sample, job.source.carried, totals.shown or [])
        files[HISTORY] = pack(totals)
        files["report.html"] = report.render(shown_model, record.plain(), sample)
    files[RUN] = record.to_bytes()
    return files


def _absent_levels(draft: DraftVersion) -> list[int]:
    if draft.action == "fit" or draft.totals is None:
        return []
    new = draft.written.totals
    return erasure.absent_levels(draft.model, set(new.levels if new else ()), draft.appended_to)


def _new_fit_record(job: AnyJob, draft: DraftVersion, fit: Fit) -> FitRecord:
    return FitRecord(
        fingerprint=job.source.fingerprint,
        settings=job.settings.public(),
        needed_float64=fit.fallbacks.float64,
        needed_solver=fit.fallbacks.solver,
        matching=fit.solver.row_filter.matching,
        population=draft.written.totals.evidence.of_population(fit.model),
    )


def _kept_fit_record(job: AnyJob, decision: Decision) -> FitRecord | None:
    """Hand on the record of the fit of a kept model. A model that was given has none."""
    if job.previous is None or not isinstance(job.settings, Settings):
        return None
    fit = job.previous.record.fit
    if fit and decision.spares_fitted_rows:
        return fit.model_copy(update={"fingerprint": job.source.fingerprint})
    return fit


def _run_facts(job: AnyJob, draft: DraftVersion) -> dict[str, Any]:
    """Give the fields of run.json that describe this run."""
    source = job.source
    model = draft.model
    writer = draft.writer
    meter = job.passes.meter
    return {
        **_counts_of_new_rows(job, draft),
        "version": draft.folder.version,
        "action": draft.action,
        "finished": _now(),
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
        "settings": job.settings.public(),
        "model": model.id,
        "solver": model.solver,
        "solver_reason": model.solver_reason,
        "precision": model.precision,
        "passes": meter.passes,
        "rows_read": {name: meter.rows_read[name] for name in ("fit", "scores")},
        "scores": {
            "name": writer.outputs[0].name,
            "format": job.format.name,
            "rows": source.rows,
            "rows_added": draft.written.rows,
            "components": model.n_components,
            "dtype": writer.outputs[0].dtype.name,
            "piece_rows": writer.piece_rows,
            "vector_column": writer.vector_column,
        },
        "drift": draft.drift,
        "libraries": {
            "dpca": __version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in _LIBRARIES},
        },
    }


def _counts_of_new_rows(job: AnyJob, draft: DraftVersion) -> dict[str, Any]:
    """Count the new levels, the flags and the clipped values, as far as the run has such things."""
    new = draft.written.totals
    if new is None:
        return {}
    counts: dict[str, Any] = {}
    by_column = zip(draft.model.categories, new.unseen, strict=True)
    if unseen := {name: rows for name, rows in by_column if rows}:
        counts["unseen_levels"] = unseen
    if getattr(job.settings, "anomaly", False):
        counts["anomalous"] = new.flagged
    if draft.writer.outputs[0].dtype == np.int8:
        counts["clipped"] = new.clipped
    return counts


def _facts_of_all_rows(totals: RunningTotals, model: Model, carried: Any) -> dict[str, Any]:
    """Give the fields of run.json that describe all the version's rows, old and new."""
    features = model.schema.features
    shown = totals.shown or []
    return {
        "missing": {
            "values": totals.gaps,
            "rows_dropped": totals.dropped,
            "absent_chunks": totals.absent_chunks,
            "empty_columns": features.names_where(model.empty),
        },
        "constant_columns": features.names_where(model.constant),
        "worst_rows": {
            "squared_error": rows_of(totals.report_rows.by_error, carried, shown),
            "t_squared": rows_of(totals.report_rows.by_distance, carried, shown),
        },
    }


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
