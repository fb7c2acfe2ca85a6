"""Applying a model outside a run: to one row, to an array in memory, or to any source."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array, float_dtype
from dpca.model import anomalies, messages, quantize
from dpca.model.scoring import score_batch
from dpca.monitor import monitor
from dpca.sources import Reader, Source, as_numpy, is_table, open_source
from dpca.sources.lazy import lazily, readers

if TYPE_CHECKING:
    from dpca.model.model import Model
    from dpca.settings import ScoreSettings

Options = Mapping[str, Any]

_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_MISSING = (None, "error", "drop", "mean")


def transform(model: Model, rows: Any, options: Options) -> Any:
    """Give the scores of `rows`, by the cheapest route that suits them."""
    if type(rows) is not np.ndarray:
        if (row := _as_one_row(model, rows)) is not None:
            return transform(model, row, options)[0]
        rows = as_numpy(rows)
    if (scores := _by_shortcut(model, rows, options)) is not None:
        return scores

    settings = _settings(model, options)
    if _is_dask_array(rows) and options.keys() <= {"missing", "dtype"}:
        one_row = np.zeros((1, *rows.shape[1:]), rows.dtype)
        open_source(one_row, settings, model.schema.expected)  # refuses a wrong shape right now
        dtype = settings.dtype or float_dtype(rows.dtype)
        of_chunk = partial(transform, model, options=options)
        return _by_chunk(of_chunk, rows, model.n_components, dtype)
    if _is_plain_row(model, rows):
        return transform(model, [rows], options)[0]
    if isinstance(rows, np.ndarray | list | tuple) and not len(rows):
        dtype = settings.dtype or float_dtype(np.asarray(rows).dtype)
        return np.zeros((0, model.n_components), dtype)

    source = open_source(rows, settings, model.schema.expected)
    if is_table(rows) and hasattr(rows, "npartitions"):
        return lazy_scores(model, source, settings.missing, settings.dtype)
    dtype = np.dtype(settings.dtype or float_dtype(source.dtype))
    scores = np.empty((source.rows, model.n_components), dtype)
    with monitor().progress("Projecting", source.rows) as advance:
        _fill(model, scores, 0, readers(source), settings.missing, advance)
    return scores


def _by_shortcut(model: Model, rows: Any, options: Options) -> Array | None:
    """Give the scores of a clean array of floats in one product, or None for anything else."""
    if type(rows) is not np.ndarray or rows.dtype not in _FLOATS:
        return None
    if options and (options.keys() != {"missing"} or options["missing"] not in _MISSING):
        return None
    width = model.n_features
    is_one_row = rows.shape == (width,) and width > 1
    if not (is_one_row or rows.shape[1:] == (width,)) or not model.preprocessor.is_linear:
        return None
    scores = model.projector.scores_if_clean(rows[None] if is_one_row else rows)
    if scores is None or model.dtype not in (None, "int8", "float16", scores.dtype):
        return None
    if model.dtype:
        scores, clipped = quantize.rounded(scores, np.dtype(model.dtype), model)
        _warn_of_clipping(clipped)
    return scores[0] if is_one_row else scores


def _is_plain_row(model: Model, rows: Any) -> bool:
    """Tell whether this is one row as a vector, or as a grid of the shape of the model's."""
    if not isinstance(rows, np.ndarray | list | tuple):
        return False
    grid = model.schema.all_inputs.shape
    if len(grid) > 1 and 1 not in grid and getattr(rows, "shape", None) == grid:
        return True
    return _has_several_inputs(model) and np.ndim(rows) == 1


def _has_several_inputs(model: Model) -> bool:
    """Tell whether a vector must be one row. For a model of one input, it is a column."""
    return len(model.schema.inputs) + len(model.categories) > 1


def _as_one_row(model: Model, rows: Any) -> Any:
    """Give a sparse vector, a pandas Series or a single map as a source of one row, else None."""
    if hasattr(rows, "tocsr") and rows.ndim == 1:
        return rows.reshape(1, -1)
    if not _has_several_inputs(model):
        return None
    if hasattr(rows, "expand_dims"):
        grid = model.schema.all_inputs
        if grid.dims:
            is_one_map = set(rows.dims) <= set(grid.dims)
        else:
            is_one_map = getattr(rows, "shape", None) == grid.shape
        return rows.expand_dims("one row") if is_one_map else None
    if _is_series(rows) and len(rows):
        return _series_as_one_row(model, rows)
    return None


def _series_as_one_row(model: Model, series: Any) -> Any:
    """Give a Series as a source of one row, or None if it is a column of vectors."""
    has_names = bool(model.feature_names) and series.index.dtype.kind not in "iu"
    columns = {*model.schema.inputs.by_column(), *model.categories} if has_names else set()
    first = series.iloc[0]
    holds_vectors = np.ndim(first) or str(first).startswith("[")
    if holds_vectors and not columns.intersection(series.index):
        return None
    if has_names:
        return series.to_frame().T.infer_objects().reset_index(drop=True)
    return series.to_numpy()[None]


def open_for_model(model: Model, rows: Any, options: Options) -> Source:
    """Open `rows` as `transform` does."""
    return open_source(rows, _settings(model, options), model.schema.expected)


def _settings(model: Model, options: Options) -> ScoreSettings:
    from dpca.settings import ScoreSettings  # pydantic takes as long to load as NumPy

    return ScoreSettings.parse(model.transform_defaults, options)


def _fill(
    model: Model,
    scores: Array,
    first: int,
    blocks: Iterable[Reader],
    missing: str,
    advance: Callable[[int], None] = lambda rows: None,
) -> None:
    """Fill `scores` with those of the rows from number `first` on."""
    unseen = np.zeros(len(model.categories), int)
    clipped = 0
    for reader in blocks:
        for batch in reader.batches(carry=False):
            out = scores[batch.start - first :][: len(batch.values)]
            scored = score_batch(model, batch, out, missing, reader.describe_row)
            unseen += np.array(scored.prepared.unseen, int)
            clipped += scored.clipped
            advance(len(out))
    if unseen.any():
        by_column = dict(zip(model.categories, unseen.tolist(), strict=True))
        monitor().note(messages.of_unseen(by_column))
    _warn_of_clipping(clipped)


def lazy_scores(model: Model, source: Source, missing: str, dtype: str | None) -> Any:
    """Give the scores of `source` as a Dask array."""
    kind = np.dtype(dtype or float_dtype(source.dtype))
    return lazily(source, partial(_scores_of_block, model, missing, kind), model.n_components, kind)


def _scores_of_block(
    model: Model, missing: str, dtype: np.dtype[Any], reader: Reader, rows: range
) -> Array:
    scores = np.empty((len(rows), model.n_components), dtype)
    _fill(model, scores, rows.start, [reader], missing)
    return scores


def anomaly_columns(model: Model, rows: Any, options: Options) -> dict[str, Array]:
    """Give each of `anomalies.COLUMNS` for `rows`, with the worst features by name."""
    anomalies.require_limits(model)
    settings = _settings(model, options)
    if (row := _as_one_row(model, rows)) is not None:
        rows = row
    rows = as_numpy(rows)
    if _is_plain_row(model, rows):
        rows = [rows]
    source = open_source(rows, settings, model.schema.expected)
    columns: dict[str, Array] = {
        name: np.empty(source.rows, kind) for name, kind in anomalies.COLUMNS.items()
    }
    for reader in readers(source):
        for batch in reader.batches(carry=False):
            count = len(batch.values)
            out = np.empty((count, model.n_components), float_dtype(source.dtype))
            misfits = anomalies.Misfits(model, count, blames=True)
            scored = score_batch(
                model, batch, out, settings.missing, reader.describe_row, [misfits]
            )
            misfits.leave_out(scored.faint)
            misfits.discount_gaps(scored.prepared.rows)
            misfits.write({name: cells[batch.start :][:count] for name, cells in columns.items()})
    columns["worst_feature"] = model.schema.features.titles(columns["worst_feature"], None)
    return columns


def inverse_transform(model: Model, scores: Any) -> Any:
    """Give the rows that `scores` stand for: lazy for a Dask array, else a NumPy array."""
    if _is_dask_array(scores):
        dtype = quantize.computed_dtype(scores.dtype)
        return _by_chunk(partial(inverse_transform, model), scores, model.n_features, dtype)
    scores = _as_score_array(model, in_component_order(model, scores))
    scores = quantize.unrounded(scores, scores.dtype, model)
    rows = np.empty((*scores.shape[:-1], model.n_features), float_dtype(scores.dtype))
    model.projector.reconstruct(
        scores.reshape(-1, model.n_components), rows.reshape(-1, model.n_features)
    )
    return rows


def _as_score_array(model: Model, scores: Any) -> Array:
    """Take the scores out of a table, a column of vectors or an array, and check their shape."""
    names = getattr(scores, "column_names", None) or getattr(scores, "columns", ())
    if "factor1" in [*names, *_last_labels(scores)]:
        raise InputError("These are scores on factors. Give those on the components instead.")
    if is_table(scores) and set(model.component_names) <= set(names):
        scores = np.column_stack([scores[name] for name in model.component_names])
    elif is_table(scores) and "scores" in names:
        scores = scores["scores"]
    values = np.asarray(scores)
    if values.dtype == object and values.ndim == 1:  # a column of vectors
        absent = np.full(model.n_components, np.nan)
        with suppress(ValueError):
            values = np.array([absent if row is None else row for row in values])
    if values.shape[-1:] != (model.n_components,) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The scores are {values.dtype} of shape {values.shape}, and the model has "
            f"{counted(model.n_components, 'component')}. Pass one column of numbers for each."
        )
    return values


def in_component_order(model: Model, scores: Any) -> Any:
    """Put the components of an xarray or a pandas Series last, and in their order."""
    names = model.component_names
    if _is_series(scores):
        has_the_names = len(scores) == len(names) and set(scores.index) == set(names)
        return scores[names] if has_the_names else scores
    for dim in getattr(scores, "dims", ()):
        labels = scores[dim].values[: len(names) + 1]
        if set(map(str, labels)) == set(names):
            return scores.sel({dim: names}).transpose(..., dim)
        if dim == "mode":
            return scores.sortby(dim).transpose(..., dim)
        if dim == "component":
            return scores.transpose(..., dim)
    return scores


def _last_labels(scores: Any) -> list[Any]:
    """Give the labels along the last dimension of an xarray or a pandas Series."""
    if _is_series(scores):
        return list(scores.index)
    is_xarray = hasattr(scores, "coords") and hasattr(scores, "ndim") and scores.ndim
    return list(scores[scores.dims[-1]].values) if is_xarray else []


def _is_series(values: Any) -> bool:
    return hasattr(values, "iloc") and hasattr(values, "to_numpy") and values.ndim == 1


def _is_dask_array(values: Any) -> bool:
    return hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def _warn_of_clipping(count: int) -> None:
    if count:
        monitor().warn(messages.of_clipping(count))


def _by_chunk(function: Callable[[Array], Array], values: Any, width: int, dtype: Any) -> Any:
    """Map `function` over chunks of whole rows of a Dask array. It gives `width` columns."""
    rows = values[:, None] if values.ndim == 1 else values
    rows = rows.rechunk(dict.fromkeys(range(1, rows.ndim), -1))
    return rows.map_blocks(
        function,
        chunks=(rows.chunks[0], (width,)),
        drop_axis=range(2, rows.ndim),
        meta=np.zeros((0, 0), dtype),
    )
