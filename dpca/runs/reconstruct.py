"""What `reconstruct` was given: scores, or raw rows."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dpca.dest.records import COMMIT, RUN
from dpca.dest.version import Version
from dpca.errors import InputError, counted
from dpca.fs import Location, locate
from dpca.model import Projection
from dpca.settings import ReconstructSettings
from dpca.sources import ExpectedSchema, Source, open_source

_SCORES_DIM = "dpca:component"


def holds_scores(source: Source) -> bool:
    return source.features.dims == (_SCORES_DIM,)


def open_scores_or_rows(data: Any, model: Projection, settings: ReconstructSettings) -> Source:
    scores = model.score_features(_SCORES_DIM)
    if settings.source_version is None and (result := _published(data, settings)) is not None:
        if result.model.id != model.id:
            raise InputError(
                f"The scores in {result.location} were made by another model. Pass "
                f"`model={str(result.location)!r}`."
            )
        return replace(result.values_source(), features=scores)

    readings: dict[str, Source] = {}
    refusals = []
    vector = replace(scores, names=tuple(f"scores[{at}]" for at in range(len(scores))))
    as_scores = [("scores", ExpectedSchema(scores)), ("scores", ExpectedSchema(vector))]
    for kind, expected in [("rows", model.expected), *as_scores]:
        if settings.input in (None, kind) and kind not in readings:
            try:
                readings[kind] = open_source(data, settings, expected)
            except InputError as refusal:
                refusals.append(refusal)
    if not readings:
        hint = f" As scores, it would need {counted(model.n_components, 'column')}." * (
            len({str(r) for r in refusals}) > 1
        )
        raise InputError(f"{refusals[0]}{hint}")
    if (
        len(readings) > 1
        and readings["scores"].features.names in (scores.names, vector.names)
        and model.feature_names != readings["scores"].features.names
    ):
        del readings["rows"]
    if len(readings) > 1:
        raise InputError(
            f"{readings['rows'].label} could be scores or raw rows, since the model keeps as many "
            "components as it has features. Pass `input='scores'` or `input='rows'`."
        )
    ((kind, source),) = readings.items()
    if kind == "scores" and source.metadata.get(b"dpca.model") not in (None, model.id.encode()):
        raise InputError(
            f"The scores in {source.label} were made by another model. Pass that one as `model`."
        )
    return replace(source, features=scores) if kind == "scores" else source


def _published(data: Any, settings: ReconstructSettings) -> Version | None:
    """The version whose scores `data` names, as a DEST, a version's folder or the scores in it."""
    if isinstance(data, Version) or not isinstance(data, str | os.PathLike | Location):
        return data if isinstance(data, Version) else None
    place = locate(data, settings.storage_options)
    place = (
        place.parent if place.name in ("scores.zarr", "scores.parquet", "scores.delta") else place
    )
    if (place / COMMIT).entry() or (place / RUN).entry():
        with suppress(InputError):
            if (result := Version.open(place)).stem == "scores":
                return result
    return None
