"""The fitted model: it projects, reconstructs, saves and loads."""

from __future__ import annotations

import io
import itertools
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import Any

import numpy as np

from dpca.errors import InputError, counted
from dpca.linalg import Array, Counts, Rows
from dpca.settings import ReadSettings
from dpca.sources import Batch, Features, Source, digest, open_source
from dpca.storage import Address, Location, locate
from dpca.values import LARGEST, Place, first_true, missing_value, reject_extremes

FORMAT = 1
_TILE_BYTES = 2**19


def score_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32 if stored.kind == "f" and stored.itemsize <= 4 else np.float64)


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Principal components of d features, of which k are kept.

    Scores are `((x - mean) / scale) @ components.T`, divided by `sqrt(explained_variance)` if
    `whiten`. Each field is an array of the same name in the model's file.
    """

    mean: Array
    """(d,)"""
    mean_residual: Array
    """(d,) what float64 rounds off the mean. It matters when the mean dwarfs the spread."""
    scale: Array
    """(d,) the standard deviations if `standardize`, else ones."""
    components: Array
    """(k, d) with orthonormal rows."""
    explained_variance: Array
    """(k,)"""
    explained_variance_ratio: Array
    """(k,) the contribution of each component to `total_variance`."""
    spectrum: Array
    """The variances of all the components that the solver found, kept or not."""
    total_variance: float
    feature_variance: Array
    """(d,) before scaling."""
    constant: Array
    """(d,) mask of the features that do not vary."""
    empty: Array
    """(d,) mask of the features that had no values. Their loadings are zero."""
    n_samples: int
    ddof: int
    standardize: bool
    whiten: bool
    solver: str
    solver_reason: str
    feature_shape: tuple[int, ...]
    feature_names: tuple[str, ...] | None
    feature_dims: tuple[str, ...] | None
    profile_cuts: Array
    """Quantiles of a sample of the fitted rows, against which drift is judged."""
    profile_below: Array
    profile_rows: int

    def __post_init__(self) -> None:
        for value in self._fields().values():
            if isinstance(value, np.ndarray):
                value.flags.writeable = False

    def __repr__(self) -> str:
        return (
            f"<dpca.Model: {counted(self.n_components, 'component')} of {self.n_features:,} "
            f"features, {self.cumulative_ratio[-1]:.1%} of the variance>"
        )

    @property
    def n_components(self) -> int:
        return len(self.components)

    @property
    def n_features(self) -> int:
        return len(self.mean)

    @property
    def cumulative_ratio(self) -> Array:
        return np.cumsum(self.explained_variance_ratio)

    @property
    def component_names(self) -> list[str]:
        return [f"pc{number}" for number in range(1, self.n_components + 1)]

    @property
    def features(self) -> Features:
        return Features(self.feature_shape, self.feature_names, self.feature_dims)

    @property
    def profile(self) -> Counts:
        return Counts(self.profile_rows, self.profile_below)

    @cached_property
    def id(self) -> str:
        """A fingerprint of the projection."""
        parts = (self.mean, self.mean_residual, self.scale, self.components, self.score_scale)
        return digest(*parts, self.feature_names).hex()

    @property
    def score_scale(self) -> Array:
        """(k,) what the projections are divided by."""
        return np.sqrt(self.explained_variance) if self.whiten else np.ones(self.n_components)

    @cached_property
    def _weights(self) -> Array:
        return np.ascontiguousarray((self.components / self.scale).T)

    def centred(self, values: Array, *, fill: bool) -> Iterator[Array]:
        """Tiles of `values - mean` (n, d). With `fill`, a missing value is the mean."""
        gaps = self.mean if fill else np.where(self.empty, self.mean, np.nan)
        needed = values.dtype.kind == "f" and (fill or self.empty.any())
        size = max(256, _TILE_BYTES // (8 * self.n_features))
        return Rows(values, fill=gaps if needed else None).tiles(self.mean, size)

    def project(
        self,
        batch: Batch,
        out: Array,
        missing: str,
        place: Place,
        observe: Callable[[Array, Array], None] | None = None,
    ) -> None:
        """Write the scores of `batch` (n, d) to `out` (n, k).

        `observe` sees each tile's complete rows: centred, and projected but not whitened.
        """
        values = batch.values
        shift, start = self.mean_residual @ self._weights, 0
        largest = min(LARGEST, float(np.finfo(out.dtype).max))
        with np.errstate(all="ignore"):
            for tile in self.centred(values, fill=missing == "mean"):
                span, start = slice(start, start + len(tile)), start + len(tile)
                scores = tile @ self._weights
                scores -= shift
                out[span] = scores / self.score_scale if self.whiten else scores
                # A bad value spoils its row's scores, so the rows need no scan of their own.
                if not np.vdot(scores, scores) < largest**2:
                    where = partial(_offset, place, batch.start + span.start)
                    reject_extremes(values[span], self.features, where, largest / self.n_features)
                    gaps = np.isnan(tile)
                    complete = ~gaps.any(axis=1)
                    if batch.dropped is not None:
                        gaps[batch.dropped[span]] = False
                    if missing == "error" and gaps.any():
                        row, column = first_true(gaps)
                        raise missing_value(where(row), self.features, column)
                    tile, scores = tile[complete], scores[complete]
                if observe is not None:
                    observe(tile, scores)

    def transform(self, rows: Any, **options: Any) -> Any:
        """The scores (n, k) of rows in memory: lazy for a Dask array, else a NumPy array.

        Named features are matched by name. `options` are those of reading, such as `missing`.
        """
        settings = ReadSettings.parse(options)
        if _is_dask(rows) and not options.keys() - {"missing"}:
            return _lazily(
                partial(self.transform, **options), rows, self.n_components, score_dtype(rows.dtype)
            )
        is_plain = isinstance(rows, np.ndarray | list | tuple)
        if is_plain and self.n_features > 1 and np.ndim(rows) == 1:
            return self.transform([rows], **options)[0]
        if is_plain and not len(rows):
            return np.zeros((0, self.n_components), score_dtype(np.asarray(rows).dtype))
        return self._transform(open_source(rows, settings, self.features), settings.missing)

    def _transform(self, source: Source, missing: str) -> Array:
        scores = np.empty((source.rows, self.n_components), score_dtype(source.dtype))
        step = source.layout.chunk_rows * max(
            1, 2**22 // self.n_features // source.layout.chunk_rows
        )
        for start, stop in itertools.pairwise([*range(0, source.rows, step), source.rows]):
            reader = source.reader(start, stop, step)
            for batch in reader.batches(carry=False):
                out = scores[batch.start : batch.start + len(batch.values)]
                self.project(batch, out, missing, reader.place)
        return scores

    def inverse_transform(self, scores: Any) -> Any:
        """The rows (n, d) that `scores` (n, k) stand for, in the original units."""
        if _is_dask(scores):
            return _lazily(
                self.inverse_transform, scores, self.n_features, score_dtype(scores.dtype)
            )
        scores = np.asarray(scores)
        if scores.shape[-1:] != (self.n_components,) or scores.dtype.kind not in "biuf":
            raise InputError(
                f"The scores are {scores.dtype} of shape {scores.shape}, and the model has "
                f"{counted(self.n_components, 'component')}. Pass one column of numbers for each."
            )
        rows = scores @ (self.components * self.score_scale[:, None] * self.scale)
        rows += self.mean_residual
        rows += np.where(self.empty, np.nan, self.mean)
        return rows.astype(score_dtype(scores.dtype), copy=False)

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        arrays = {name: value for name, value in self._fields().items() if value is not None}
        np.savez(file, allow_pickle=False, format=FORMAT, **arrays)
        return file.getvalue()

    def save(
        self, path: Address | Location, storage_options: Mapping[str, Any] | None = None
    ) -> str | None:
        """Write the model as an .npz file. A model already there is kept, under the name returned."""
        file, data = locate(path, storage_options), self.to_bytes()
        earlier, backup = replaceable_model(file), None
        if earlier is not None and earlier != data:
            stem = file.name.removesuffix(".npz")
            backups = (file.parent / f"{stem}.v{number}.npz" for number in itertools.count(1))
            backup = next(backup for backup in backups if backup.entry() is None)
            backup.write(earlier, durable=True)
        file.write(data, durable=True)
        return None if backup is None else str(backup)

    @classmethod
    def from_bytes(cls, data: bytes, label: str) -> Model:
        try:
            with np.load(io.BytesIO(data), allow_pickle=False) as file:
                stored = dict(file)
            if (version := int(stored.pop("format"))) <= FORMAT:
                return cls(**{field.name: _restored(field.name, stored) for field in fields(cls)})
        except (
            ValueError,
            KeyError,
            TypeError,
            OSError,
            EOFError,
            RuntimeError,
            zipfile.BadZipFile,
        ):
            raise InputError(
                f"{label} is not a dpca model, or is damaged. Restore it or fit again."
            ) from None
        raise InputError(f"{label} has format {version}, from a newer dpca. Upgrade dpca.")


def _restored(name: str, stored: Mapping[str, Array]) -> Any:
    if name in ("feature_names", "feature_dims") and name not in stored:
        return None
    value = stored[name]
    if name in ("feature_shape", "feature_names", "feature_dims"):
        return tuple(value.tolist())
    return value if value.ndim else value.item()


def replaceable_model(file: Location) -> bytes | None:
    """The model at `file`, if any. Anything else there is an error, for nothing is overwritten."""
    if (file.parent / "run.json").entry() is not None:
        raise InputError(f"{file} is inside a published version. Save the model elsewhere.")
    if (entry := file.entry()) is None:
        return None
    is_zip = not entry.is_folder and file.read(0, 2) == b"PK"
    data = (file.read() if is_zip else None) or b""
    try:
        Model.from_bytes(data, str(file))
    except InputError:
        raise InputError(
            f"{file} exists and is not a dpca model. Choose another file name."
        ) from None
    return data


def _offset(place: Place, start: int, row: int) -> str:
    return place(start + row)


def _is_dask(values: Any) -> bool:
    return hasattr(values, "map_blocks") and hasattr(values, "numblocks")


def _lazily(
    function: Callable[[Array], Array], values: Any, width: int, dtype: np.dtype[Any]
) -> Any:
    rows = values.rechunk(dict.fromkeys(range(1, values.ndim), -1))
    rows = rows if rows.ndim == 2 else rows.reshape(len(rows), -1)
    return rows.map_blocks(
        function, chunks=(rows.chunks[0], (width,)), meta=np.zeros((0, 0), dtype)
    )
