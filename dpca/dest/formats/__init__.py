"""The formats of the results, by name. Each is imported only when it is used."""

from dpca.dest.formats.base import Writer
from dpca.extras import imported
from dpca.settings import WriteSettings
from dpca.sources import Source


def writer_type(source: Source, settings: WriteSettings) -> type[Writer]:
    name = settings.format or source.usual_format
    writer: type[Writer] = imported(f"dest.formats.{name}:{name.capitalize()}Writer")
    return writer


def vector_column(source: Source, settings: WriteSettings, *, cosine: bool) -> str | None:
    """Scores for a search are one vector."""
    is_table = (settings.format or source.usual_format) != "zarr"
    return settings.vector_column or ("scores" if cosine and is_table else None)
