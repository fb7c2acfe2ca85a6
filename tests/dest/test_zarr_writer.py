"""dpca writes Zarr's metadata itself: what that saves, and that Zarr would write the same."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from helpers import columns, parquet, rows
from zarr.codecs import BloscCodec, Crc32cCodec

import dpca


def test_writing_zarr_does_not_wait_for_zarr_to_load():
    np.save("x.npy", rows())
    script = "import sys, dpca; dpca.reduce('x.npy', 'out'); print('zarr' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
    assert Path("out/v1/scores.zarr/zarr.json").exists()


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_zarr_would_write_the_same_metadata():
    ids = np.arange(300)
    carried = {"id": ids, "name": ids.astype(str), "flag": ids > 9, "weight": ids.astype("f4")}
    parquet("t.parquet", columns(rows()) | carried)
    dpca.reduce("t.parquet", "out", keep=list(carried), format="zarr")
    ours, theirs = Path("out/v1/scores.zarr"), zarr.create_group("theirs")
    for name, array in zarr.open_group(ours, mode="r").arrays():
        theirs.create_array(
            name,
            shape=array.shape,
            chunks=array.chunks,
            dtype=array.dtype,
            fill_value=array.fill_value,
            compressors=[BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()],
            dimension_names=array.metadata.dimension_names,
            attributes=dict(array.attrs),
        )
    zarr.consolidate_metadata("theirs")

    def without_defaults(item):  # which either side may spell out
        defaults = [("storage_transformers", []), ("configuration", {"endian": "little"})]
        return {key: value for key, value in item.items() if (key, value) not in defaults}

    for name in [".", "scores", "component", *carried]:
        written, expected = (
            json.loads(Path(root, name, "zarr.json").read_text(), object_hook=without_defaults)
            for root in (ours, "theirs")
        )
        assert written == expected
