"""Every option, defined once: a flag, a TOML key and a Python keyword are the same field."""

from __future__ import annotations

import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from dpca.errors import InputError, shortened, suggestion

DEFAULT_THRESHOLD = 0.9


def _any_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _type_name(value: Any) -> object:
    return _any_case(getattr(value, "name", None) or getattr(value, "__name__", value))


def _comma_separated(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [str(name) for name in value] if hasattr(value, "__iter__") else value


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


class Labelled(BaseModel):
    """An xarray, a pandas Series or a grid as plain values, to be matched with the features."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    dims: list[str | None]
    shape: list[int]
    labels: list[list[Any] | None]
    """Each dimension has its labels, or None."""
    values: list[float | None]
    """These are flattened, with None for NaN."""


def _with_labels(value: Any) -> Any:
    """Keep the labels and the shape of an array. One that has neither becomes a plain list."""
    if isinstance(value, Mapping) and isinstance(value.get("values"), list):
        return Labelled(**value)
    if isinstance(value, Labelled) or not hasattr(value, "shape"):
        return value
    if hasattr(value, "iloc"):
        if value.ndim == 2:
            return _labelled(value, [axis.name for axis in value.axes], value.axes)
        if value.index.nlevels > 1:
            return _with_labels(value.to_xarray())
        if list(value.index) != list(range(len(value))):
            return _labelled(value, [value.index.name], [value.index])
    elif hasattr(value, "coords") and value.dims:
        value = value.unstack()
        labels = [value[dim] if dim in value.coords else None for dim in value.dims]
        return _labelled(value, list(value.dims), labels)
    elif sum(size > 1 for size in value.shape) > 1:
        return _labelled(value, [None] * len(value.shape), [None] * len(value.shape))
    return value.__array__().ravel().tolist()


def _labelled(array: Any, dims: Sequence[Any], labels: Sequence[Any]) -> Labelled:
    import numpy as np

    def plain(values: Any) -> list[Any]:
        if values.dtype.kind == "M":
            return list(np.datetime_as_string(values, "auto").tolist())
        return list(values.tolist() if values.dtype.kind in "iuf" else map(str, values.tolist()))

    values = np.asarray(array, float).ravel()
    return Labelled(
        dims=[None if dim is None else str(dim) for dim in dims],
        shape=list(array.shape),
        labels=[None if each is None else plain(np.asarray(each)) for each in labels],
        values=[None if math.isnan(value) else value for value in values.tolist()],
    )


def _feature_weights(value: Any) -> object:
    """Parse `coslat`, or numbers by name or position, which text has as `a=2,b=1` or `2,1`."""
    if value is None or (isinstance(value, str) and _any_case(value) == "coslat"):
        return _any_case(value)
    try:
        found = _as_weights(value)
    except (TypeError, ValueError):
        raise ValueError("should be coslat, or numbers such as age=2,income=0.5 or 2,0.5") from None
    if isinstance(found, Labelled):
        weights = [weight for weight in found.values if weight is not None]
    else:
        weights = list(found.values() if isinstance(found, dict) else found)
    if not (weights and all(weight == 0 or 1e-30 <= weight <= 1e30 for weight in weights)):
        raise ValueError("each should be 0, or from 1e-30 to 1e30")
    return found


def _as_weights(value: Any) -> Labelled | dict[str, float] | list[float]:
    if isinstance(value, str):
        cells = [cell.rpartition("=") for cell in value.split(",")]
        value = {name.strip(): w for name, _, w in cells} if "=" in value else value.split(",")
    is_series = hasattr(value, "iloc") and value.ndim == 1
    if is_series and value.index.is_unique and all(isinstance(n, str) for n in value.index):
        value = value.to_dict()
    value = _with_labels(value)
    if isinstance(value, Labelled):
        return value
    if isinstance(value, Mapping):
        return {str(name): float(weight) for name, weight in value.items()}
    return list(map(float, value))


def _joined(value: Any) -> object:
    return ",".join(value) if isinstance(value, list | tuple) else value


FormatName = Literal["zarr", "parquet", "delta"]
"""Results can be stored in these formats. `dest/formats` has a file for each."""
AnyCase = BeforeValidator(_any_case)
Number = BeforeValidator(_no_flag)
Names = Annotated[tuple[str, ...] | None, BeforeValidator(_comma_separated)]


class ReadSettings(BaseModel):
    """How to read a source, and with what resources."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )

    _OTHER_KEYWORDS: ClassVar[tuple[str, ...]] = ()

    features_in_rows: bool = False
    """The array is stored as features x samples."""
    sample_dim: str | None = None
    """The dimension that holds the samples, by name or number. By default the first."""
    variable: Annotated[str | None, BeforeValidator(_joined)] = None
    """Which array holds the features: a variable, several on one grid, a layer or raw/X."""
    columns: Names = None
    """The features, comma-separated; * is a wildcard. By default the vector columns, or else every
    number that is not an id, a label or a date."""
    exclude: Names = None
    """Columns that are not features. They are carried beside the scores."""
    keep: Names = None
    """The columns to carry beside the scores. By default all that are not features."""
    source_version: Annotated[int | None, Number] = Field(default=None, ge=0)
    """A Delta version or an Iceberg snapshot id. By default the newest."""
    catalog: str | None = Field(default=None, min_length=1)
    """With this PyIceberg catalog, the source is namespace.table."""
    header: bool | None = None
    """Whether the first row of a CSV file names its columns. By default judged from the row."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between a CSV file's cells. By default judged from its first lines."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a CSV file. By default judged from its numbers."""
    rows_are_data: bool = False
    """Every row of a CSV file is data, even one that looks like totals, a title or a note."""
    encoding: Annotated[str, AnyCase] = "utf-8"
    """The text encoding of CSV files, such as cp1252, gbk or utf-16."""
    missing: Annotated[Literal["error", "drop", "mean"], AnyCase] = "error"
    """Missing values: stop, drop the row (its scores are NaN), or fill with the column mean. A
    model remembers it."""
    absent_chunks: Annotated[Literal["error", "fill", "drop"], AnyCase] = "error"
    """Zarr or HDF5 chunks that are not stored: stop, read the fill value, or drop their rows."""
    fill_absent: Names = None
    """Carried Zarr arrays, such as a label that is mostly zeros, whose absent chunks hold the fill
    value."""
    duplicate_samples: Annotated[Literal["error", "first", "keep"], AnyCase] = "error"
    """A time or a cell's name that is in several joined files: stop, count it in the first, or keep
    all and carry the name of the file."""
    memory: Annotated[ByteSize | None, Number] = None
    """Memory budget per worker, such as 2GB. By default from the machine."""
    workers: Annotated[int | None, Number] = Field(default=None, ge=1, le=4096)
    """How many blocks are worked on at once. By default one per core."""
    scheduler: str | None = None
    """threads, processes, or a Dask scheduler's address. By default an active Client or threads."""
    cluster_timeout: Annotated[float, Number] = Field(default=60, gt=0)
    """Seconds to wait for a cluster that has no workers."""
    storage_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """Passed to fsspec for every URL. A key that is a URL prefix holds options for that prefix."""

    @classmethod
    def parse(cls, *layers: Mapping[str, Any]) -> Self:
        """Make settings from `layers`, of which the later override the earlier."""
        options: dict[str, Any] = {}
        for layer in layers:
            given = {key: value for key, value in layer.items() if value is not None}
            if given.keys() & SELECTION:
                options = {key: value for key, value in options.items() if key not in SELECTION}
            options |= given
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            raise InputError(cls._explain(error.errors()[0])) from None

    def given(self) -> dict[str, Any]:
        """Give the options that were set, as a layer for `parse`."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def public(self) -> dict[str, Any]:
        """Give the options as JSON, without those that may hold credentials."""
        options = self.model_dump(mode="json", exclude={"storage_options", "scheduler"})
        return options | self.of_model() if isinstance(self, _Fitting) else options

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        """Word one of pydantic's faults as a message."""
        problem = str(fault["msg"]).removeprefix("Value error, ").removeprefix("Input ")
        if not fault["loc"]:
            return problem
        name = str(fault["loc"][0])
        if fault["type"] != "extra_forbidden":
            shown = "" if name == "storage_options" else f" is {shortened(repr(fault['input']))}"
            return f"Setting {name}{shown}: {problem}."
        if name in Settings.model_fields:
            return f"Setting {name} has no effect on this job. Leave it out."
        known = [*cls.model_fields, *cls._OTHER_KEYWORDS]
        return f"Unknown setting {name!r}.{suggestion(name, known)}"

    @field_validator("scheduler")
    @classmethod
    def _a_scheduler(cls, value: str | None) -> str | None:
        if value is None or ":" in value:
            return value
        if (word := value.strip().lower()) in ("threads", "processes"):
            return word
        raise ValueError("should be threads, processes, or an address such as tcp://host:8786")

    @field_validator("encoding")
    @classmethod
    def _an_encoding(cls, value: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), value)
        except LookupError:
            raise ValueError("should be a text encoding, such as cp1252, gbk or utf-16") from None
        return value

    @field_validator("sample_dim", "weights", mode="before", check_fields=False)
    @classmethod
    def _number_as_name(cls, value: object) -> object:
        return str(value) if isinstance(value, int) else value

    @model_validator(mode="after")
    def _one_sample_axis(self) -> Self:
        if self.features_in_rows and self.sample_dim is not None:
            raise ValueError("Give either `features_in_rows` or `sample_dim`, not both.")
        return self


SELECTION = ("threshold", "components", "min_eigenvalue", "recall")
"""These options choose the number of components. One of them is in force."""


class _Scoring(BaseModel):
    model_config = ReadSettings.model_config

    dtype: Annotated[
        Literal["float64", "float32", "float16", "int8"] | None, BeforeValidator(_type_name)
    ] = None
    """Of the scores: float64, float32, float16 or int8. A model remembers it. By default float32
    for a source of float32 or less, else float64."""
    max_loss: Annotated[float, Number] = Field(default=0.5, ge=0, le=1)
    """Refuse a fit that leaves out more than this share of the rows as missing, and a source that
    has shrunk by as much."""


class _Fitting(_Scoring):
    threshold: Annotated[float | None, Number] = None
    """Keep the fewest components whose cumulative contribution reaches this. By default 0.9."""
    components: Annotated[int | None, Number] = Field(default=None, ge=1)
    """Keep exactly this many components instead."""
    min_eigenvalue: Annotated[float | None, Number] = Field(default=None, gt=0, allow_inf_nan=False)
    """Keep the components whose variance is above this. With standardize, 1 is Kaiser's rule."""
    recall: Annotated[float | None, Number] = None
    """Keep the fewest components that preserve this share of each row's ten nearest neighbours."""
    cosine: bool = False
    """For search by cosine: rows of unit length, no centring, and scores of unit length."""
    fit_where: str | None = Field(default=None, min_length=1, max_length=100_000)
    """Fit on the rows that meet an SQL condition, such as "day < '2026-10-01'". All get scores."""
    fit_rows: Annotated[int | None, Number] = Field(default=None, ge=2)
    """Fit on a seeded sample of about this many rows. All get scores."""
    weights: str | None = Field(default=None, min_length=1)
    """The column that holds the weight of each row in the fit."""
    mask: Annotated[str | Labelled | list[bool] | None, BeforeValidator(_with_labels)] = None
    """Which of an array's features to use: the name of a boolean for each, or none. By default
    highly_variable, if there is one."""
    normalize_total: Annotated[float | None, Number] = Field(default=None, gt=0, le=1e30)
    """Scale each row to this sum, over all its features, before the mask."""
    log1p: bool = False
    """Take sign(x) log(1 + |x|) of the numbers, which tames heavy tails."""
    categorical: Names = None
    """Columns that become one feature for each of their levels."""
    center: bool = True
    """Subtract each feature's mean. Without it, the second moments are decomposed."""
    standardize: bool = False
    """Divide each feature by its standard deviation: PCA of the correlation matrix."""
    feature_weights: Annotated[
        Literal["coslat"] | Labelled | dict[str, float] | list[float] | None,
        BeforeValidator(_feature_weights),
    ] = None
    """Multiply the features, after standardizing: by name (age=2,income=0.5), by position (2,0.5),
    or by the root of the cosine of their latitude (coslat)."""
    whiten: bool = False
    """Give the scores unit variance."""
    ddof: Annotated[int, Number] = Field(default=1, ge=0)
    """Variances divide by n - ddof."""
    solver: Annotated[str, AnyCase] = "auto"
    """One such as covariance or tsqr. auto takes the cheapest that keeps the accuracy promise."""
    max_passes: Annotated[int, Number] = Field(default=60, ge=2)
    """The randomized solver fails if it needs more passes over the rows than this."""

    @field_validator("components", mode="before")
    @classmethod
    def _not_a_fraction(cls, value: object) -> object:
        if re.fullmatch(r"0?\.\d*[1-9]\d*", str(value)):
            raise ValueError("should be a count. For a share of the variance, give `threshold`")
        return value

    @field_validator("threshold", "recall")
    @classmethod
    def _a_fraction(cls, value: float | None) -> float | None:
        if value is None or 0 < value <= 1:
            return value
        hint = f". For {value:g}%, write {value / 100:g}" if 1 < value <= 100 else ""
        raise ValueError(f"should be a fraction above 0 and at most 1, such as 0.9{hint}")

    @property
    def selection(self) -> str:
        """Name the option that chooses the number of components."""
        return next((name for name in SELECTION if getattr(self, name)), "threshold")

    @property
    def share(self) -> float:
        """Give the threshold, which counts only if that is the `selection`."""
        return self.threshold or DEFAULT_THRESHOLD

    @property
    def is_centred(self) -> bool:
        return self.center and not self.cosine

    def of_model(self) -> dict[str, Any]:
        """Give the options that decide a model, given the rows."""
        options = self.model_dump(mode="json", include=set(MODEL_OPTIONS))
        threshold = self.share if self.selection == "threshold" else None
        return options | {"threshold": threshold, "center": self.is_centred}

    @model_validator(mode="after")
    def _one_selection(self) -> Self:
        given = [name for name in SELECTION if getattr(self, name)]
        if len(given) > 1:
            raise ValueError(f"Give either `{given[0]}` or `{given[1]}`, not both.")
        for name, is_asked in {
            "center": self.center and "center" in self.model_fields_set,
            "standardize": self.standardize,
            "feature_weights": self.feature_weights,
            "categorical": self.categorical,
            "missing='mean'": getattr(self, "missing", None) == "mean",
        }.items():
            if self.cosine and is_asked:
                raise ValueError(f"`{name}` would change the cosines. Leave out it or `cosine`.")
        if self.fit_rows and self.fit_rows <= (self.components or 0):
            raise ValueError("`fit_rows` is too few for that many components. Give far more rows.")
        return self


class ScoreSettings(ReadSettings, _Scoring):
    """Settings for scores in memory."""

    _OTHER_KEYWORDS = ("labelled",)


class FitSettings(ReadSettings, _Fitting):
    """Settings for fitting a model."""


class WriteSettings(ReadSettings):
    """Settings for storing results."""

    format: Annotated[FormatName | None, AnyCase] = None
    """How to store the results. By default zarr for arrays, delta for Delta, else parquet."""
    vector_column: str | None = Field(default=None, min_length=1)
    """In a table, store the scores as one list column of this name instead of pc1..pcK."""
    keep_versions: Annotated[int | None, Number] = Field(default=None, ge=1)
    """Delete all but this many of the newest versions. By default all are kept."""


class ReconstructSettings(WriteSettings):
    """Settings for going back to the features."""

    input: Annotated[Literal["scores", "rows"] | None, AnyCase] = None
    """What the source holds: scores or rows. By default judged from its columns."""
    max_loss: Annotated[float, Number] = Field(default=0.5, ge=0, le=1)
    """Refuse a source that has shrunk by more than this share of its rows."""


class TransformSettings(WriteSettings, _Scoring):
    """Settings for projecting with a model."""

    anomaly: bool = False
    """Beside the scores, store how odd each row is: t2, spe, anomalous and worst_feature."""
    hold_on_drift: bool = False
    """When the new rows have drifted from the model, publish nothing, and exit with status 3."""
    fail_on_drift: bool = False
    """When the new rows have drifted from the model, publish, then exit with status 3."""


class Settings(TransformSettings, FitSettings):
    """Settings for the whole job."""

    refit: Annotated[Literal["always", "on-drift", "never"], AnyCase] = "always"
    """When the source has changed: fit anew, keep the model until the rows drift, or keep it."""

    @model_validator(mode="after")
    def _drift_is_measured(self) -> Self:
        if self.fail_on_drift and self.refit == "always":
            raise ValueError(
                "`fail_on_drift` needs a kept model: set `refit` to never or on-drift."
            )
        return self


USUAL = ("threshold", "components", "standardize", "columns", "exclude", "missing", "refit")


def in_order_of_use(settings: type[ReadSettings]) -> dict[str, FieldInfo]:
    fields = settings.model_fields
    return {name: fields[name] for name in USUAL if name in fields} | fields


MODEL_OPTIONS = tuple(
    name
    for name in _Fitting.model_fields
    if name not in (*_Scoring.model_fields, "max_passes", "mask")
)
SCORE_OPTIONS = ("missing", "format", "vector_column", "input", "anomaly", "dtype")
"""These options decide the stored scores, given the rows and a model."""
ROLE_OPTIONS = ("exclude", "keep", "categorical", "weights")
"""These options take single columns out of the features."""
FEATURE_OPTIONS = (
    "features_in_rows",
    "sample_dim",
    "variable",
    "columns",
    "header",
    "mask",
    *ROLE_OPTIONS,
)
"""These options decide which features a source has."""
