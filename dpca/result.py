"""A published version as users hold it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dpca.dest import reading
from dpca.dest.version import Version
from dpca.errors import InputError
from dpca.model import Model

if TYPE_CHECKING:
    from dpca.plots import ResultPlots


class Result:
    """A result is one version of a DEST: a model, and the scores that it gave.

    Get one from `dpca.reduce`, `dpca.transform` or `dpca.open`.

    Example:
        >>> result = dpca.open("out")
        >>> result.scores.compute(), result.model.explained_variance_ratio
    """

    def __init__(self, version: Version) -> None:
        self._version = version

    def __repr__(self) -> str:
        return f"<dpca.Result: {self.rows:,} rows at {self._version.location}>"

    def _repr_html_(self) -> str:
        from dpca import report

        return report.summary(self.model, self.run, str(self._version.location))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self._version == other._version

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def path(self) -> str:
        """Give the version's folder."""
        return self._version.path

    @property
    def scores_path(self) -> str:
        """Give the Zarr group, Parquet folder or Delta table of the values, for other tools."""
        location = self._version.values_location
        return str(location) if location.is_remote else location.path

    @property
    def version(self) -> str:
        """Name the version, such as v3."""
        return self._version.version

    @property
    def versions(self) -> tuple[str, ...]:
        """List the DEST's versions, oldest first. Those that a rollback undid count as oldest."""
        return self._version.versions

    @property
    def pinned(self) -> str | None:
        """Name the version whose model runs must keep, if any."""
        return self._version.pinned

    @property
    def is_new(self) -> bool:
        """Tell whether the call that returned this has published anything."""
        return self._version.is_new

    @property
    def rows(self) -> int:
        """Count the rows that it holds."""
        return self._version.rows

    @property
    def format(self) -> str:
        """Name the format of the values, such as zarr, parquet or delta."""
        return self._version.record.scores.format

    @property
    def run(self) -> Mapping[str, Any]:
        """Give the contents of run.json, which describe the run that wrote the version.

        If the call that returned this had nothing to do, `action`, `reason`, `finished`, `passes`,
        `rows_read`, `seconds` and the scores' `rows_added` describe that call instead.
        """
        return self._version.run

    @property
    def drift(self) -> Mapping[str, Any] | None:
        """Give the verdict on the rows that were last projected with a kept model."""
        return self.run.get("drift")

    @cached_property
    def model(self) -> Model:
        """Give the model that made the scores."""
        return self._version.model

    @cached_property
    def scores(self) -> Any:
        """Give the scores as a lazy Dask array (rows, components), in the order of the source."""
        return reading.lazy_rows(holding(self, "scores").values_source())

    @cached_property
    def reconstructed(self) -> Any:
        """Give the rows that `reconstruct` wrote, as a lazy Dask array in their first shape."""
        rows = reading.lazy_rows(holding(self, "reconstructed").values_source())
        return rows.reshape(self.rows, *self._version.model.schema.inputs.shape)

    @cached_property
    def plot(self) -> ResultPlots:
        """Offer Plotly figures: `scree()`, `scores()`, `biplot()`, `patterns()` and `series()`."""
        from dpca.plots import ResultPlots

        return ResultPlots(holding(self, "scores"))

    def to_pandas(self) -> Any:
        """Give the carried columns and the values as one data frame, in memory."""
        return reading.to_frame(self._version.values_source())

    def annotate(self, adata: Any) -> None:
        """Put `X_pca`, `PCs` and `uns["pca"]` into an AnnData, where scanpy would have put its own.

        Args:
            adata: An AnnData, whose cells and genes are matched by name.

        Example:
            >>> dpca.reduce("cells.h5ad", "out").annotate(adata)
        """
        from dpca.annotate import annotate

        annotate(adata, self.to_pandas(), self.model, self.path)


def version_of(result: Result) -> Version:
    """Give the `Version` behind a result, for dpca's own use."""
    return result._version


def holding(result: Result, stem: str) -> Version:
    """Do as `version_of`, but refuse a result that does not hold `stem`, such as "scores"."""
    version = version_of(result)
    if version.stem != stem:
        raise InputError(
            f"{version.location} holds {version.values_location.name}. Use .{version.stem}."
        )
    return version
