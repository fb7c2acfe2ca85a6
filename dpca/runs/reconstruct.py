"""Going back from scores to the features. Raw rows are denoised: projected, and then taken back."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, get_args

import numpy as np

from dpca.dest.formats.base import Output
from dpca.dest.records import COMMIT, RUN
from dpca.dest.version import Version
from dpca.dest.write_pass import WritePass
from dpca.errors import InputError, counted
from dpca.fs import Location, locate
from dpca.linalg import Array, float_dtype
from dpca.model import Model, quantize
from dpca.model.scoring import float64_scores
from dpca.runs.draft import DraftVersion, write_draft
from dpca.runs.job import Job
from dpca.settings import FormatName, ReconstructSettings
from dpca.sources import Batch, Block, ExpectedSchema, Features, Reader, Source, open_source

_SCORES_DIM = "dpca:component"
"""A source of scores is marked by having its features along this dimension."""


def write_reconstructed(job: Job[ReconstructSettings], model: Model) -> DraftVersion:
    """Write the reconstruction of every row into a draft."""
    source = job.source
    inputs = model.schema.inputs
    if not len(inputs):
        raise InputError("The model has only levels. Use its inverse_transform, in Python.")
    holds_scores = source.features.dims == (_SCORES_DIM,)
    dtype = quantize.computed_dtype(source.dtype) if holds_scores else float_dtype(source.dtype)
    outputs = [Output("reconstructed", inputs, dtype)]
    for name, levels in model.categories.items():
        if name not in source.carried_names:
            outputs.append(Output.scalar(name, np.int32, Features((len(levels),), tuple(levels))))
    make_pass = partial(
        _ReconstructPass,
        model=model,
        missing=job.settings.missing,
        score_dtype=source.dtype if holds_scores else None,
    )
    plan = job.plan_for(model.n_features)
    job.passes.guard.begin(plan)
    action = "reconstruct" if holds_scores else "denoise"
    write = partial(write_draft, job, model, outputs, make_pass, action=action, plan=plan)
    return job.passes.stage("Reconstruct", write)


@dataclass(frozen=True, kw_only=True)
class _ReconstructPass(WritePass):
    """This writes the numbers that scores stand for, and the likeliest level of each category."""

    model: Model
    missing: str
    score_dtype: np.dtype[Any] | None
    """The source's scores are stored as this type. With None, the source holds raw rows."""

    def convert(self, reader: Reader, block: Block, batch: Batch, out: Mapping[str, Array]) -> None:
        model = self.model
        if self.score_dtype is None:
            scores = float64_scores(model, batch, self.missing, reader.describe_row)
        else:
            scores = quantize.unrounded(batch.values, self.score_dtype, model)
        if not model.categories:
            model.projector.reconstruct(scores, out["reconstructed"])
            return
        rows = np.empty((len(scores), model.n_features))
        model.projector.reconstruct(scores, rows)
        first = len(model.schema.inputs)
        out["reconstructed"][...] = rows[:, :first]
        for name, levels in model.categories.items():
            shares = rows[:, first : first + len(levels)]
            first += len(levels)
            if name in out:
                out[name][:, 0] = np.where(np.isnan(shares[:, 0]), -1, shares.argmax(axis=1))


def open_scores_or_rows(data: Any, model: Model, settings: ReconstructSettings) -> Source:
    """Open a source that holds scores, or raw rows, and find out which."""
    as_scores = model.schema.scores(_SCORES_DIM)
    version = _published_scores(data, settings) if settings.source_version is None else None
    if version is not None:
        if version.model.id != model.id:
            raise InputError(
                f"The scores in {version.location} were made by another model. Pass "
                f"`model={str(version.location)!r}`."
            )
        return replace(version.values_source(), features=as_scores)

    readings = _readings(data, model, settings)
    if "scores" not in readings:
        return readings["rows"]
    source = readings["scores"]
    if "rows" in readings:
        names = source.features.names
        is_named_as_scores = names in (as_scores.names, _in_one_column(as_scores).names)
        if not is_named_as_scores or names == model.feature_names:
            raise InputError(
                f"{source.label} could be scores or raw rows, since the model keeps as many "
                "components as it has features. Pass `input='scores'` or `input='rows'`."
            )
    if source.metadata.get(b"dpca.model") not in (None, model.id.encode()):
        raise InputError(
            f"The scores in {source.label} were made by another model. Pass that one as `model`."
        )
    return replace(source, features=as_scores)


def _readings(data: Any, model: Model, settings: ReconstructSettings) -> dict[str, Source]:
    """Open `data` as "rows" and as "scores", as far as it can be each. It must be one."""
    scores = model.schema.scores(_SCORES_DIM)
    attempts = [
        ("rows", model.schema.expected),
        ("scores", ExpectedSchema(scores)),
        ("scores", ExpectedSchema(_in_one_column(scores))),
    ]
    readings: dict[str, Source] = {}
    refusals = []
    for kind, expected in attempts:
        if settings.input in (None, kind) and kind not in readings:
            try:
                readings[kind] = open_source(data, settings, expected)
            except InputError as refusal:
                refusals.append(str(refusal))
    if readings:
        return readings
    message = refusals[0]
    if len(set(refusals)) > 1:
        message += f" As scores, it would need {counted(model.n_components, 'column')}."
    raise InputError(message)


def _in_one_column(scores: Features) -> Features:
    """Name the scores as the items of a vector column."""
    return replace(scores, names=tuple(f"scores[{item}]" for item in range(len(scores))))


def _published_scores(data: Any, settings: ReconstructSettings) -> Version | None:
    """Find the version that `data` names: as a DEST, a version's folder or the scores in it."""
    if isinstance(data, Version):
        return data
    if not isinstance(data, str | os.PathLike | Location):
        return None
    location = locate(data, settings.storage_options)
    if location.name in [f"scores.{name}" for name in get_args(FormatName)]:
        location = location.parent
    if (location / COMMIT).entry() or (location / RUN).entry():
        with suppress(InputError):
            version = Version.open(location)
            if version.stem == "scores":
                return version
    return None
