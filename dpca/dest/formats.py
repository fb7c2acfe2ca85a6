"""The formats of the results, by name. Each is imported only when it is used."""

from pkgutil import resolve_name

from dpca.dest.writer import Writer
from dpca.settings import WriteSettings
from dpca.sources import Source

_WRITERS = {"zarr": "zarr_writer:ZarrWriter", "parquet": "parquet_writer:ParquetWriter"}


def writer_type(source: Source, settings: WriteSettings) -> type[Writer]:
    name = settings.format_for(is_table=source.is_table)
    writer: type[Writer] = resolve_name(f"dpca.dest.{_WRITERS[name]}")
    return writer
