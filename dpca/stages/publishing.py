"""The record of a run, and the commit."""

from __future__ import annotations

import json
import platform
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

import numpy as np

from dpca import report
from dpca.model import Model, to_bytes
from dpca.passes.context import Context
from dpca.passes.highlights import rows_of
from dpca.settings import WriteSettings
from dpca.sources import Mark
from dpca.stages.projecting import HISTORY, History, Projection
from dpca.store.destination import Destination
from dpca.store.manifest import MANIFEST_FORMAT, put
from dpca.store.packing import pack
from dpca.store.result import FORMAT, Result
from dpca.version import __version__


def publish(
    context: Context,
    settings: WriteSettings,
    dest: Destination,
    projection: Projection,
    mark: Mark,
    facts: Mapping[str, Any],
) -> Result:
    """Complete the draft and commit it. `facts` join the record."""
    draft, base, rows = projection.draft, projection.base, context.source.rows
    if not draft.is_committed:
        files = projection.written.files | projection.writer.finish(rows)
        if base is None:
            files |= put(draft.folder, "model.npz", to_bytes(projection.model))
        record = _record(context, settings, projection) | dict(facts)
        if (history := projection.history) is not None:
            record |= _of_all_rows(history, projection.model, context.source.carried)
            sample = rows_of(history.highlights.sample, context.source.carried, history.shown or [])
            files |= put(draft.folder, HISTORY, pack(history))
            files |= put(
                draft.folder, "report.html", report.render(projection.model, record, sample)
            )
        files |= put(draft.folder, "run.json", json.dumps(record, indent=2).encode() + b"\n")
        every = {**(base.manifest["files"] if base else {}), **files}
        manifest = {"format": MANIFEST_FORMAT, "files": every, "source": mark}
        put(draft.folder, "manifest.json", json.dumps(manifest).encode())
        dest.commit(draft, [*files, "manifest.json"], rows, settings.keep_versions)
    dest.finish_commit()
    if projection.action == "fit":
        dest.summaries.keep_only(context.worth_keeping)
    return Result.open(dest.location)


def _record(context: Context, settings: WriteSettings, projection: Projection) -> dict[str, Any]:
    source, model, writer = context.source, projection.model, projection.writer

    return {
        "format": FORMAT,
        "version": projection.draft.version,
        "action": projection.action,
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
        },
        "settings": settings.public(),
        "model": model.id,
        "solver": model.solver,
        "solver_reason": model.solver_reason,
        "precision": model.precision,
        "passes": context.passes,
        "rows_read": {name: context.rows_read[name] for name in ("fit", "scores")},
        "scores": {
            "name": writer.stem,
            "format": writer.FORMAT,
            "rows": source.rows,
            "rows_added": projection.written.rows,
            "components": model.n_components,
            "dtype": writer.dtype.name,
            "piece_rows": writer.piece_rows,
            "vector_column": writer.vector_column,
        },
        "drift": projection.drift,
        "fit": None,
        "change": None,
        "libraries": {
            "dpca": __version__,
            "python": platform.python_version(),
            **{name: version(name) for name in ("numpy", "dask", "zarr", "pyarrow")},
        },
    }


def _of_all_rows(history: History, model: Model, carried: Any) -> dict[str, Any]:
    def named(mask: Any) -> list[str]:
        return [model.features.name(column) for column in np.flatnonzero(mask).tolist()]

    return {
        "missing": {
            "values": history.gaps,
            "rows_dropped": history.dropped,
            "absent_chunks": history.absent_chunks,
            "empty_columns": named(model.empty),
        },
        "constant_columns": named(model.constant),
        "worst_rows": {
            "squared_error": rows_of(history.highlights.by_error, carried, history.shown or []),
            "t_squared": rows_of(history.highlights.by_distance, carried, history.shown or []),
        },
    }
