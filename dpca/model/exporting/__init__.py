"""A model for other runtimes, each chosen by the name of its file."""

from __future__ import annotations

from dpca.errors import InputError
from dpca.extras import imported
from dpca.fs import Location
from dpca.model import files
from dpca.model.projection import Projection
from dpca.monitor import monitor


def export(model: Projection, file: Location) -> None:
    suffix = file.name.rpartition(".")[2]
    if suffix.lower() not in ("onnx", "faiss"):
        raise InputError(f"{file} ends in neither .onnx nor .faiss. Name it for what will read it.")
    files.refuse_published(file)
    data = imported(f"model.exporting.{suffix.lower()}:to_bytes")(model)
    if backup := files.write(file, data, f".{suffix}", keeps=file.read() not in (None, data)):
        monitor().note(f"What was at {file} is now {backup}.")
