"""The settings as keywords for editors. `make options` writes this file."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict


class ReadOptions(TypedDict, total=False):
    columns: str | Iterable[str | int] | None
    """The features, comma-separated; * is a wildcard. By default the vector columns, or else every
    number that is not an id, a label or a date."""
    exclude: str | Iterable[str | int] | None
    """Columns that are not features. They are carried beside the scores."""
    missing: Literal["error", "drop", "mean"]
    """Missing values: stop, drop the row (its scores are NaN), or fill with the column mean. A
    model remembers it."""
    features_in_rows: bool
    """The array is stored as features x samples."""
    sample_dim: str | int | None
    """The dimension that holds the samples, by name or number. By default the first."""
    variable: str | Iterable[str] | None
    """Which array holds the features: a variable, several on one grid, a layer or raw/X."""
    keep: str | Iterable[str | int] | None
    """The columns to carry beside the scores. By default all that are not features."""
    source_version: int | None
    """A Delta version or an Iceberg snapshot id. By default the newest."""
    catalog: str | None
    """With this PyIceberg catalog, the source is namespace.table."""
    header: bool | None
    """Whether the first row of a CSV file names its columns. By default judged from the row."""
    delimiter: str | None
    """The character between a CSV file's cells. By default judged from its first lines."""
    decimal: Literal[".", ","] | None
    """The decimal mark of a CSV file. By default judged from its numbers."""
    rows_are_data: bool
    """Every row of a CSV file is data, even one that looks like totals, a title or a note."""
    encoding: str
    """The text encoding of CSV files, such as cp1252, gbk or utf-16."""
    absent_chunks: Literal["error", "fill", "drop"]
    """Zarr or HDF5 chunks that are not stored: stop, read the fill value, or drop their rows."""
    fill_absent: str | Iterable[str | int] | None
    """Carried Zarr arrays, such as a label that is mostly zeros, whose absent chunks hold the fill
    value."""
    duplicate_samples: Literal["error", "first", "keep"]
    """A time or a cell's name that is in several joined files: stop, count it in the first, or keep
    all and carry the name of the file."""
    memory: str | int | None
    """Memory budget per worker, such as 2GB. By default from the machine."""
    workers: int | None
    """How many blocks are worked on at once. By default one per core."""
    scheduler: str | None
    """threads, processes, or a Dask scheduler's address. By default an active Client or threads."""
    cluster_timeout: float
    """Seconds to wait for a cluster that has no workers."""
    storage_options: Mapping[str, Any] | None
    """Passed to fsspec for every URL. A key that is a URL prefix holds options for that prefix."""


class FitOptions(ReadOptions, total=False):
    threshold: float | None
    """Keep the fewest components whose cumulative contribution reaches this. By default 0.9."""
    components: int | None
    """Keep exactly this many components instead."""
    standardize: bool
    """Divide each feature by its standard deviation: PCA of the correlation matrix."""
    dtype: Any
    """Of the scores: float64, float32, float16 or int8. A model remembers it. By default float32
    for a source of float32 or less, else float64."""
    max_loss: float
    """Refuse a fit that leaves out more than this share of the rows as missing, and a source that
    has shrunk by as much."""
    min_eigenvalue: float | None
    """Keep the components whose variance is above this. With standardize, 1 is Kaiser's rule."""
    recall: float | None
    """Keep the fewest components that preserve this share of each row's ten nearest neighbours."""
    cosine: bool
    """For search by cosine: rows of unit length, no centring, and scores of unit length."""
    fit_where: str | None
    """Fit on the rows that meet an SQL condition, such as "day < '2026-10-01'". All get scores."""
    fit_rows: int | None
    """Fit on a seeded sample of about this many rows. All get scores."""
    weights: str | int | None
    """The column that holds the weight of each row in the fit."""
    mask: Any
    """Which of an array's features to use: the name of a boolean for each, or none. By default
    highly_variable, if there is one."""
    normalize_total: float | None
    """Scale each row to this sum, over all its features, before the mask."""
    log1p: bool
    """Take sign(x) log(1 + |x|) of the numbers, which tames heavy tails."""
    categorical: str | Iterable[str | int] | None
    """Columns that become one feature for each of their levels."""
    center: bool
    """Subtract each feature's mean. Without it, the second moments are decomposed."""
    feature_weights: Any
    """Multiply the features, after standardizing: by name (age=2,income=0.5), by position (2,0.5),
    or by the root of the cosine of their latitude (coslat)."""
    whiten: bool
    """Give the scores unit variance."""
    ddof: int
    """Variances divide by n - ddof."""
    solver: str
    """One such as covariance or tsqr. auto takes the cheapest that keeps the accuracy promise."""
    max_passes: int
    """The randomized solver fails if it needs more passes over the rows than this."""


class TransformOptions(ReadOptions, total=False):
    dtype: Any
    """Of the scores: float64, float32, float16 or int8. A model remembers it. By default float32
    for a source of float32 or less, else float64."""
    max_loss: float
    """Refuse a fit that leaves out more than this share of the rows as missing, and a source that
    has shrunk by as much."""
    format: Literal["zarr", "parquet", "delta"] | None
    """How to store the results. By default zarr for arrays, delta for Delta, else parquet."""
    vector_column: str | None
    """In a table, store the scores as one list column of this name instead of pc1..pcK."""
    keep_versions: int | None
    """Delete all but this many of the newest versions. By default all are kept."""
    anomaly: bool
    """Beside the scores, store how odd each row is: t2, spe, anomalous and worst_feature."""
    hold_on_drift: bool
    """When the new rows have drifted from the model, publish nothing, and exit with status 3."""
    fail_on_drift: bool
    """When the new rows have drifted from the model, publish, then exit with status 3."""


class ReconstructOptions(ReadOptions, total=False):
    format: Literal["zarr", "parquet", "delta"] | None
    """How to store the results. By default zarr for arrays, delta for Delta, else parquet."""
    vector_column: str | None
    """In a table, store the scores as one list column of this name instead of pc1..pcK."""
    keep_versions: int | None
    """Delete all but this many of the newest versions. By default all are kept."""
    input: Literal["scores", "rows"] | None
    """What the source holds: scores or rows. By default judged from its columns."""
    max_loss: float
    """Refuse a source that has shrunk by more than this share of its rows."""


class Options(FitOptions, TransformOptions, total=False):
    refit: Literal["always", "on-drift", "never"]
    """When the source has changed: fit anew, keep the model until the rows drift, or keep it."""
