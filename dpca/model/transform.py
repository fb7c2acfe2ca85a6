"""Applying a model to any source, outside a run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array, float_dtype
from dpca.model import anomalies, quantize
from dpca.model.messages import of_clipping, of_unseen
from dpca.model.projection import Projecting, Projection
from dpca.monitor import monitor
from dpca.sources import Reader, Source, as_numpy, is_table, open_source
from dpca.sources.lazy import lazily, readers

if TYPE_CHECKING:
    from dpca.settings import ScoreSettings

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_MISSING = (None, "error", "drop", "mean")


def transform(model: Projection, rows: Any, options: Mapping[str, Any]) -> Any:
    if type(rows) is not np.ndarray and (row := _as_one_row(model, rows)) is not None:
        return transform(model, row, options)[0]
    rows = as_numpy(rows) if type(rows) is not np.ndarray else rows
    is_simple = not options or options.keys() == {"missing"}
    if is_simple and options.get("missing") in _MISSING and _takes_at_once(model, rows):
        scores = model.scores_if_clean(rows if rows.ndim == 2 else rows[None])
        if scores is not None and model.dtype in (None, "int8", "float16", scores.dtype):
            scores = (
                _rounded(model, scores, model.dtype, "row {}".format) if model.dtype else scores
            )
            return scores if rows.ndim == 2 else scores[0]
    settings = _settings(model, options)
    if _is_dask(rows) and not options.keys() - {"missing", "dtype"}:
        open_source(np.zeros((1, *rows.shape[1:]), rows.dtype), settings, model.expected)
        dtype = settings.dtype or float_dtype(rows.dtype)
        return _by_chunk(
            partial(transform, model, options=options), rows, model.n_components, dtype
        )
    if _is_plain_row(model, rows):
        return transform(model, [rows], options)[0]
    if isinstance(rows, np.ndarray | list | tuple) and not len(rows):
        dtype = settings.dtype or float_dtype(np.asarray(rows).dtype)
        return np.zeros((0, model.n_components), dtype)
    source = open_source(rows, settings, model.expected)
    if is_table(rows) and hasattr(rows, "npartitions"):
        return lazy_scores(model, source, settings.missing, settings.dtype)
    dtype = np.dtype(settings.dtype or float_dtype(source.dtype))
    scores = np.empty((source.rows, model.n_components), dtype)
    with monitor().progress("Projecting", source.rows) as advance:
        _fill(model, scores, 0, readers(source), settings.missing, advance)
    return scores


def _is_plain_row(model: Projection, rows: Any) -> bool:
    """Tell whether this is one row as a vector, or as a grid of the shape of the model's."""
    if not isinstance(rows, np.ndarray | list | tuple):
        return False
    grid = model.all_inputs.shape
    if len(grid) > 1 and 1 not in grid and getattr(rows, "shape", None) == grid:
        return True
    return len(model.inputs) + len(model.categories) > 1 and np.ndim(rows) == 1


def _as_one_row(model: Projection, rows: Any) -> Any:
    """A sparse vector, a pandas Series or a single map as a source of one row. Else None."""
    width = len(model.inputs) + len(model.categories)
    shape = model.all_inputs.shape
    if hasattr(rows, "tocsr") and rows.ndim == 1:
        return rows.reshape(1, -1)
    if hasattr(rows, "expand_dims") and width > 1:
        dims = model.all_inputs.dims
        is_one = {*rows.dims} <= {*dims} if dims else getattr(rows, "shape", None) == shape
        return rows.expand_dims("one row") if is_one else None
    if not (_is_series(rows) and len(rows) and width > 1):
        return None
    columns = {*model.inputs.by_column(), *model.categories} if model.feature_names else set()
    is_keyed_by_columns = rows.index.dtype.kind not in "iu" and columns.intersection(rows.index)
    first = rows.iloc[0]
    if not is_keyed_by_columns and (np.ndim(first) or str(first).startswith("[")):
        return None  # a column of vectors
    if model.feature_names and rows.index.dtype.kind not in "iu":
        return rows.to_frame().T.infer_objects().reset_index(drop=True)
    return rows.to_numpy()[None]


def opened(model: Projection, rows: Any, options: Mapping[str, Any]) -> Source:
    return open_source(rows, _settings(model, options), model.expected)


def _takes_at_once(model: Projection, rows: Any) -> bool:
    is_prepared = model.log1p or model.categories or model.normalize_total
    if type(rows) is not np.ndarray or rows.dtype not in _FLOATS or is_prepared:
        return False
    width = model.n_features
    return rows.shape[1:] == (width,) or (rows.shape == (width,) and width > 1)


def _settings(model: Projection, options: Mapping[str, Any]) -> ScoreSettings:
    from dpca.settings import ScoreSettings  # pydantic takes as long to load as NumPy

    return ScoreSettings.parse(model.transform_defaults, options)


def _fill(
    model: Projection,
    scores: Array,
    first: int,
    sources: Iterable[Reader],
    missing: str,
    advance: Callable[[int], None] = lambda rows: None,
) -> None:
    """With the scores of the rows from `first` on."""
    unseen = np.zeros(len(model.categories), int)
    clipped = 0
    for reader in sources:
        for batch in reader.batches(carry=False):
            out = scores[batch.start - first :][: len(batch.values)]
            storing = quantize.Storing(model, batch, out, reader.describe_row)
            prepared = Projecting(
                model, batch, storing.scores, missing, reader.describe_row
            ).finished()
            unseen += np.array(prepared.unseen, int)
            clipped += storing.finish()
            advance(len(out))
    if unseen.any():
        monitor().note(of_unseen(dict(zip(model.categories, unseen.tolist(), strict=True))))
    _warn_of_clipping(clipped)


def _rounded(model: Projection, scores: Array, dtype: str, place: Callable[[int], str]) -> Array:
    scores, clipped = quantize.rounded(scores, np.dtype(dtype), model, place)
    _warn_of_clipping(clipped)
    return scores


def lazy_scores(model: Projection, source: Source, missing: str, dtype: str | None) -> Any:
    kind = np.dtype(dtype or float_dtype(source.dtype))
    return lazily(source, partial(_scores_of_block, model, missing, kind), model.n_components, kind)


def _scores_of_block(
    model: Projection, missing: str, dtype: np.dtype[Any], reader: Reader, rows: range
) -> Array:
    _fill(
        model,
        scores := np.empty((len(rows), model.n_components), dtype),
        rows.start,
        [reader],
        missing,
    )
    return scores


def anomalies_of(model: Projection, rows: Any, options: Mapping[str, Any]) -> dict[str, Array]:
    anomalies.require_limits(model)
    settings = _settings(model, options)
    if (row := _as_one_row(model, rows)) is not None:
        rows = row
    rows = as_numpy(rows)
    source = open_source([rows] if _is_plain_row(model, rows) else rows, settings, model.expected)
    found: dict[str, Array] = {
        name: np.empty(source.rows, kind) for name, kind in anomalies.COLUMNS.items()
    }
    for reader in readers(source):
        for batch in reader.batches(carry=False):
            out = {name: cells[batch.start :][: len(batch.values)] for name, cells in found.items()}
            scores = np.empty((len(batch.values), model.n_components), float_dtype(source.dtype))
            misfits = anomalies.Misfits(model, len(scores), blames=True)
            projecting = Projecting(model, batch, scores, settings.missing, reader.describe_row)
            for scored in projecting:
                misfits.add(scored)
            misfits.leave_out(projecting.faint)
            misfits.discount_gaps(projecting.prepared.rows)
            misfits.write(out)
    found["worst_feature"] = model.features.titles(found["worst_feature"], None)
    return found


def in_order(model: Projection, scores: Any) -> Any:
    """An xarray or a pandas Series of scores, with the components last and in their order."""
    names = model.component_names
    if _is_series(scores):
        return (
            scores[names] if len(scores) == len(names) and {*scores.index} == {*names} else scores
        )
    for dim in getattr(scores, "dims", ()):
        if {*map(str, scores[dim].values[: len(names) + 1])} == {*names}:
            return scores.sel({dim: names}).transpose(..., dim)
        if dim in ("component", "mode"):
            return (
                scores.sortby(dim).transpose(..., dim)
                if dim == "mode"
                else scores.transpose(..., dim)
            )
    return scores


def inverse_transform(model: Projection, scores: Any) -> Any:
    if _is_dask(scores):
        dtype = quantize.computed_dtype(scores.dtype)
        return _by_chunk(partial(inverse_transform, model), scores, model.n_features, dtype)
    scores = in_order(model, scores)
    names = getattr(scores, "column_names", None) or getattr(scores, "columns", ())
    if "factor1" in [*names, *_last_labels(scores)]:
        raise InputError("These are scores on factors. Give those on the components instead.")
    if is_table(scores) and set(model.component_names) <= set(names):
        scores = np.column_stack([scores[name] for name in model.component_names])
    scores = np.asarray(scores["scores"] if is_table(scores) and "scores" in names else scores)
    if scores.dtype == object and scores.ndim == 1:  # a column of vectors
        absent = np.full(model.n_components, np.nan)
        with suppress(ValueError):
            scores = np.array([absent if row is None else row for row in scores])
    if scores.shape[-1:] != (model.n_components,) or scores.dtype.kind not in "biuf":
        raise InputError(
            f"The scores are {scores.dtype} of shape {scores.shape}, and the model has "
            f"{counted(model.n_components, 'component')}. Pass one column of numbers for each."
        )
    scores = quantize.unrounded(scores, scores.dtype, model)
    rows = np.empty((*scores.shape[:-1], model.n_features), float_dtype(scores.dtype))
    model.reconstruct(scores.reshape(-1, model.n_components), rows.reshape(-1, model.n_features))
    return rows


def _last_labels(scores: Any) -> list[Any]:
    """Those along the last dimension of an xarray or a pandas Series."""
    if _is_series(scores):
        return list(scores.index)
    is_xarray = hasattr(scores, "coords") and hasattr(scores, "ndim") and scores.ndim
    return list(scores[scores.dims[-1]].values) if is_xarray else []


def _is_series(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "to_numpy") and values.ndim == 1


def _is_dask(values: Any) -> bool:
    return hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def _warn_of_clipping(count: int) -> None:
    if count:
        monitor().warn(of_clipping(count))


def _by_chunk(function: Callable[[Array], Array], values: Any, width: int, dtype: Any) -> Any:
    """`function` of each chunk of whole rows, which keep their shape."""
    rows = values[:, None] if values.ndim == 1 else values
    rows = rows.rechunk(dict.fromkeys(range(1, rows.ndim), -1))
    return rows.map_blocks(
        function,
        chunks=(rows.chunks[0], (width,)),
        drop_axis=range(2, rows.ndim),
        meta=np.zeros((0, 0), dtype),
    )
