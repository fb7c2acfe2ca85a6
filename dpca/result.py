"""A published version as users hold it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dpca.dest import reading
from dpca.dest.version import Version
from dpca.errors import InputError
from dpca.extras import imported
from dpca.objects.model import Model, model_of

if TYPE_CHECKING:
    from dpca.plots import ResultPlots


class Result:
    """One version of a DEST: a model, and the scores that it gave.

    Get one from `dpca.reduce`, `dpca.transform` or `dpca.open`.
    """

    def __init__(self, published: Version) -> None:
        self._published = published

    def __repr__(self) -> str:
        return f"<dpca.Result: {self.rows:,} rows at {self._published.location}>"

    def _repr_html_(self) -> str:
        own = self._published
        return str(imported("report:summary")(own.model, own.run, str(own.location)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Result) and self._published == other._published

    def __hash__(self) -> int:
        return hash(self.path)

    @property
    def path(self) -> str:
        """The version's folder."""
        return self._published.path

    @property
    def scores_path(self) -> str:
        """The Zarr group, Parquet folder or Delta table that holds the values, for other tools."""
        place = self._published.values_location
        return str(place) if place.is_remote else place.path

    @property
    def version(self) -> str:
        """Such as v3."""
        return self._published.version

    @property
    def versions(self) -> tuple[str, ...]:
        """All that the DEST holds, oldest first. Those that a rollback undid count as oldest."""
        return self._published.versions

    @property
    def pinned(self) -> str | None:
        """The version whose model runs must keep, if any."""
        return self._published.pinned

    @property
    def is_new(self) -> bool:
        """Whether the call that returned this published anything."""
        return self._published.is_new

    @property
    def rows(self) -> int:
        """How many rows it holds."""
        return self._published.rows

    @property
    def format(self) -> str:
        """zarr, parquet or delta."""
        return self._published.format

    @property
    def run(self) -> Mapping[str, Any]:
        """The contents of run.json, which describe the run that wrote the version.

        If the call that returned this had nothing to do, `action`, `reason`, `finished`, `passes`,
        `rows_read`, `seconds` and the scores' `rows_added` describe that call instead.
        """
        return self._published.run

    @property
    def drift(self) -> Mapping[str, Any] | None:
        """The verdict on the rows that were last projected with a kept model."""
        return self.run.get("drift")

    @cached_property
    def model(self) -> Model:
        """The model that gave the scores."""
        return model_of(self._published.model)

    @cached_property
    def scores(self) -> Any:
        """A lazy Dask array (rows, components), in the order of the source."""
        return reading.lazy_rows(holding(self, "scores").values_source())

    @cached_property
    def reconstructed(self) -> Any:
        """Of a version that `reconstruct` wrote: a lazy Dask array of rows in their first shape."""
        rows = reading.lazy_rows(holding(self, "reconstructed").values_source())
        return rows.reshape(self.rows, *self._published.model.inputs.shape)

    @cached_property
    def plot(self) -> ResultPlots:
        """Plotly figures: `scree()`, `scores()`, `biplot()`, `patterns()` and `series()`."""
        from dpca.plots import ResultPlots

        return ResultPlots(holding(self, "scores"))

    def to_pandas(self) -> Any:
        """The carried columns and the values as one data frame, in memory."""
        return reading.to_frame(self._published.values_source())

    def annotate(self, adata: Any) -> None:
        """Put `X_pca`, `PCs` and `uns["pca"]` into an AnnData, matching cells and genes by name."""
        annotate = imported("annotate:annotate")
        annotate(adata, self.to_pandas(), self._published.model, self.path)


def version_of(result: Result) -> Version:
    return result._published


def holding(result: Result, stem: str) -> Version:
    """Unless it holds something else than that: scores, or reconstructed rows."""
    if (own := version_of(result)).stem != stem:
        raise InputError(f"{own.location} holds {own.values_location.name}. Use .{own.stem}.")
    return own
