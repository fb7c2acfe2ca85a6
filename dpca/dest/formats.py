"""The formats of the results, by name. Each is imported only when it is used."""

from dpca.dest.writer import Writer
from dpca.extras import imported
from dpca.settings import WriteSettings
from dpca.sources import Source


def writer_type(source: Source, settings: WriteSettings) -> type[Writer]:
    name = settings.format or source.usual_format
    writer: type[Writer] = imported(f"dest.{name}_writer:{name.capitalize()}Writer")
    return writer
