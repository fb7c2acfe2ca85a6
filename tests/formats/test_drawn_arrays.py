"""Each format of arrays, as its real writer draws it, against what its real reader gives."""

from pathlib import Path

import anndata
import h5py
import hdf5plugin
import ml_dtypes
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import scipy.sparse
import xarray as xr
import zarr
from drawing import Read, draws
from numpy.testing import assert_allclose

import dpca

pytestmark = pytest.mark.filterwarnings("ignore")
TYPES = ["f8", ">f8", "f4", ">f4", "f2", "i2", ">i4", "i8", "u1", "u2"]


def drawn_shape(draw):
    return (draw.integer(5, 40), *(draw.integer(2, 5) for _ in range(draw.one(1, 1, 2))))


def drawn_chunks(draw, shape):
    return tuple(draw.one(size, draw.integer(1, size)) for size in shape)


def hdf5_options(draw, shape, dtype):
    if draw.chance(0.2):
        return {}
    options = {"chunks": drawn_chunks(draw, shape), "shuffle": draw.chance()}
    options["maxshape"] = tuple(draw.one(size, size, size + 9, None) for size in shape)
    options |= draw.one(
        {},
        {"compression": "gzip"},
        {"compression": "gzip", "fletcher32": True},
        {"compression": "lzf"},
        dict(hdf5plugin.Zstd()),
        dict(hdf5plugin.LZ4()),
        {"scaleoffset": 0} if np.dtype(dtype).kind in "iu" else {},
    )
    return options | draw.one({}, {"fillvalue": 7})


@draws(60)
def test_hdf5(draw):
    shape, dtype = drawn_shape(draw), draw.one(*TYPES)
    options = hdf5_options(draw, shape, dtype)
    height = options.get("chunks", shape)[0]
    written = draw.one(shape[0], draw.integer(1, -(-shape[0] // height)) * height)
    written = min(written, shape[0])
    group = draw.one("", "entry/", "a/b/")
    has_scales = draw.chance(0.3)
    layout = {"libver": draw.one("earliest", "latest"), "userblock_size": draw.one(0, 0, 512)}
    with h5py.File("x.h5", "w", track_order=draw.chance(), **layout) as file:
        stored = file.create_dataset(f"{group}x", shape, dtype, **options)
        stored[:written] = draw.numbers(shape, dtype)[:written]
        file[f"{group}name"] = draw.words(shape[0])
        file.create_dataset(f"{group}run", data=draw.numbers(shape[0], "i4"), compression="lzf")
        for axis, size in enumerate(shape if has_scales else ()):
            file[f"scales/d{axis}"] = 10 * np.arange(size)
            file[f"scales/d{axis}"].make_scale()
            stored.dims[axis].attach_scale(file[f"scales/d{axis}"])
        if draw.chance(0.3):
            file["z/alias"] = draw.one(stored, h5py.SoftLink(stored.name))
    with h5py.File("x.h5") as file:
        rows = file[f"{group}x"][...]
        carried = {name: file[group + name][...] for name in ("name", "run")}
    if written < shape[0]:
        with pytest.raises(dpca.InputError, match="never written"):
            Read(draw, "x.h5")
        assert np.isnan(Read(draw, "x.h5", absent_chunks="drop").values[written:]).all()
    read = Read(draw, "x.h5", absent_chunks="error" if written == shape[0] else "fill")
    read.assert_rows(rows)
    read.assert_carried(carried | ({"d0": 10 * np.arange(shape[0])} if has_scales else {}))
    assert (read.names is not None) == has_scales


def write_netcdf(draw, path, form, shape, first):
    """Returns the group of the variable `v`."""
    is_new = form == "NETCDF4"
    dims = ("time", "station", "level")[: len(shape)]
    with netCDF4.Dataset(path, "w", format=form) as root:
        is_unlimited = draw.chance()
        for dim, size in zip(dims, (None if is_unlimited else shape[0], *shape[1:]), strict=True):
            root.createDimension(dim, size)
        time = root.createVariable("time", draw.one("f8", "i4"), ("time",))
        time.units = f"days since 2000-01-{(day := draw.integer(1, 9)):02}"
        time[:] = first + 10 - day + np.arange(shape[0])
        stations = draw.shuffled([f"st{number}" for number in range(shape[1])])
        if is_new and draw.chance():
            root.createVariable("station", str, ("station",))[:] = np.array(stations, object)
        else:
            root.createDimension("letters", 5)
            letters = root.createVariable("station", "S1", ("station", "letters"))
            letters[:] = np.array(stations, "S5").view("S1").reshape(-1, 5)
        group = root.createGroup("inner") if is_new and shape[1] % 2 else root
        storage = {}
        if form.startswith("NETCDF4") and draw.chance(0.8):
            storage = {"chunksizes": drawn_chunks(draw, shape), "shuffle": draw.chance()}
            storage |= {"compression": draw.one(None, "zlib", "zstd"), "fletcher32": draw.chance()}
        for name, over, options in (("v", dims, storage), ("quality", dims[:1], {})):
            dtype = draw.one("f8", "f4", "i2", "i4")
            fill = draw.one(None, -999)
            variable = group.createVariable(name, dtype, over, fill_value=fill, **options)
            if dtype == "i2" and draw.chance():
                variable.scale_factor, variable.add_offset = draw.one(0.5, 0.25), 100.0
            written = draw.one(shape[0], shape[0], draw.integer(1, shape[0]))
            variable[:written] = draw.numbers(shape[: len(over)], dtype)[:written]
        return group.path


@draws(60)
def test_netcdf(draw):
    form = draw.one(
        *["NETCDF4"] * 3,
        "NETCDF4_CLASSIC",
        "NETCDF3_CLASSIC",
        "NETCDF3_64BIT",
        "NETCDF3_64BIT_DATA",
    )
    _, *row = drawn_shape(draw)
    fields, qualities, times = [], [], []
    for number in range(draw.integer(1, 3)):
        path = f"{number}.nc"
        group = write_netcdf(draw, path, form, (draw.integer(3, 20), *row), 100 * number)
        with netCDF4.Dataset(path) as root:  # unlike xarray, it knows the default fill values
            holder = root if group == "/" else root[group]
            values, quality = (holder[n][:].astype(float).filled(np.nan) for n in ("v", "quality"))
        coords = xr.load_dataset(path, engine="netcdf4")
        stations = coords.station.to_numpy().astype(str)
        fields.append(xr.DataArray(values, {"dim_1": stations}))
        qualities.append(quality)
        times += list(coords.time.to_numpy())
    read = Read(draw, "*.nc" if len(fields) > 1 or draw.chance() else "0.nc")
    stations = fields[0].dim_1.to_numpy()
    read.assert_rows(np.concatenate([field.sel(dim_1=stations) for field in fields]))
    assert list(read.features.labels()["station"]) == list(stations)
    read.assert_carried({"quality": np.concatenate(qualities), "time": pd.to_datetime(times)})


def zarr_options(draw, shape, dtype):
    chunks = drawn_chunks(draw, shape)
    if draw.chance():
        compressor = draw.one(None, numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.BZ2())
        filters = draw.one(None, None, [numcodecs.Shuffle(np.dtype(dtype).itemsize)])
        keys = {"name": "v2", "separator": draw.one(".", "/")}
        layout = {"order": draw.one("C", "F"), "chunk_key_encoding": keys, "filters": filters}
        return {"zarr_format": 2, "chunks": chunks, "compressors": compressor, **layout}
    codecs = zarr.codecs
    compressors = draw.one([], [codecs.ZstdCodec()], [codecs.BloscCodec()], [codecs.GzipCodec()])
    order = tuple(draw.shuffled(range(len(shape))))
    return {
        "chunks": chunks,
        "shards": draw.one(None, tuple(size * draw.integer(1, 3) for size in chunks)),
        "compressors": compressors + draw.one([], [codecs.Crc32cCodec()]),
        "filters": draw.one([], [codecs.TransposeCodec(order=order)]),
        "serializer": codecs.BytesCodec(endian=draw.one("little", "big")),
    }


@draws(40)
def test_zarr(draw):
    shape, dtype = drawn_shape(draw), draw.one(*TYPES)
    options = zarr_options(draw, shape, dtype) | {"config": {"write_empty_chunks": True}}
    stored = zarr.create_array("x.zarr", shape=shape, dtype=dtype, **options)
    stored[...] = draw.numbers(shape, dtype)
    rows = zarr.open_array("x.zarr")[...]
    axis = draw.integer(0, len(shape) - 1)
    Read(draw, "x.zarr", sample_dim=axis).assert_rows(np.moveaxis(rows, axis, 0))


@draws(30)
def test_what_xarray_writes(draw):
    shape = drawn_shape(draw)
    dims = ("time", "lat", "lon")[: len(shape)]
    values = draw.numbers(shape, draw.one("f8", "f4"))
    values[draw.gaps(shape[0]), 0] = np.nan
    coords = {"time": pd.date_range("2020", periods=shape[0], freq=draw.one("D", "6h", "MS"))}
    coords |= {"lat": np.linspace(-60, 60, shape[1]), "ship": ("time", draw.words(shape[0]))}
    data = xr.Dataset({"v": (dims, values), "is_good": ("time", draw.numbers(shape[0], "?"))})
    data = data.assign_coords(coords)
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 3.0, "_FillValue": -32768}
    encoding = {"v": draw.one({}, packing, {"_FillValue": -1e30})}
    path, engine = draw.one(
        ("x.zarr", "zarr"), ("x.nc", "h5netcdf"), ("x.nc", "netcdf4"), ("x.nc", "scipy")
    )
    if engine == "zarr":
        data.to_zarr(path, encoding=encoding, zarr_format=draw.one(2, 3), write_empty_chunks=True)
    else:
        data.to_netcdf(path, engine=engine, encoding=encoding)
    stored = xr.load_dataset(path, engine=engine)
    for source in (path, stored):
        read = Read(draw, source)
        read.assert_rows(stored.v, rtol=1e-12)
        assert_allclose(read.features.labels()["lat"], stored.lat)
        read.assert_carried({name: stored[name].to_index() for name in ("time", "ship", "is_good")})


def drawn_obs(draw, count):
    gaps = draw.gaps(count)
    columns = {
        "depth": draw.numbers(count, "f4"),
        "batch": pd.Categorical(np.where(gaps, None, draw.words(count))),
        "donor": draw.words(count),
        "is_doublet": draw.numbers(count, "?"),
        "cell_id": pd.arrays.IntegerArray(2**60 + np.arange(count), gaps),
        "plate": pd.arrays.IntegerArray(draw.numbers(count, "i2"), draw.gaps(count)),
        "passed": pd.arrays.BooleanArray(draw.numbers(count, "?"), draw.gaps(count)),
    }
    chosen = dict(draw.shuffled(list(columns.items()))[: draw.integer(0, 5)])
    index = pd.Index([f"cell{n}" for n in range(count)], name=draw.one(None, "barcode"))
    return pd.DataFrame(chosen, index)


@draws(30)
def test_anndata(draw):
    shape = draw.integer(5, 40), draw.integer(3, 8)
    kinds = (np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix)

    def matrix():
        counts = draw.numbers(shape, draw.one("f4", "f8", "i4")) * draw.numbers(shape, "?")
        return draw.one(*kinds)(counts)

    path, variable = draw.one("x.h5ad", "x.zarr"), draw.one(None, "counts", "raw/X")
    with pd.option_context("future.infer_string", False):  # an older anndata needs that
        var = pd.DataFrame(index=draw.shuffled([f"g{n}" for n in range(shape[1])]))
        var["highly_variable"] = np.arange(shape[1]) % draw.one(1, 2) == 0
        cells = anndata.AnnData(
            matrix(), drawn_obs(draw, shape[0]), var, layers={"counts": matrix()}
        )
        cells.raw = anndata.AnnData(matrix(), var=var[::-1])
        options = {}
        if hasattr(anndata, "WriteCompat"):  # from 0.14 on there are several layouts
            options["compat"] = draw.one(*anndata.WriteCompat)
        if path == "x.zarr":
            cells.write_zarr(path, **options)
        else:
            cells.write_h5ad(path, compression=draw.one(None, "gzip", "lzf"), **options)
        stored = (anndata.read_zarr if path == "x.zarr" else anndata.read_h5ad)(path)
    owner = stored.raw if variable == "raw/X" else stored
    rows = scipy.sparse.csr_array(stored.layers["counts"] if variable == "counts" else owner.X)
    is_used = owner.var.highly_variable.to_numpy()
    for source in (path, stored):
        read = Read(draw, source, variable=variable, absent_chunks="fill")
        read.assert_rows(rows.toarray()[:, is_used])
        assert list(read.names) == list(owner.var_names[is_used])
        columns = {name: list(cells) for name, cells in stored.obs.items()}
        read.assert_carried({"obs": list(stored.obs_names), **columns})


@draws(40)
def test_numpy_scipy_and_safetensors(draw):
    form = draw.one("npy", "npz", "compressed.npz", "safetensors", "sparse.npz")
    _, *row = drawn_shape(draw)
    dtype = draw.one(*TYPES)
    blocks, labels = [], []
    for number in range(draw.integer(1, 3)):
        path = f"{number}.{form}"
        values = draw.numbers((draw.integer(2, 20), *row), dtype)
        run = draw.numbers(len(values), "i8")
        if form == "npy":
            np.save(path, np.asarray(values, order=draw.one("C", "F")))
            blocks.append(np.load(path))
        elif form == "sparse.npz":
            flat = scipy.sparse.coo_array(values.reshape(len(values), -1).astype("f4").clip(0))
            matrix = flat.asformat(draw.one("csr", "csc", "coo", "bsr"))
            scipy.sparse.save_npz(path, matrix, compressed=draw.chance())
            blocks.append(scipy.sparse.load_npz(path).toarray())
        elif form == "safetensors":
            kind = ml_dtypes.bfloat16 if dtype == "f2" else np.dtype(dtype).newbyteorder("=")
            safetensors.numpy.save_file({"x": values.astype(kind), "run": run}, path)
            blocks.append(safetensors.numpy.load_file(path)["x"])
            labels.append(run)
        else:
            save = np.savez if form == "npz" else np.savez_compressed
            save(path, x=np.asarray(values, order=draw.one("C", "F")), run=run)
            blocks.append(np.load(path)["x"])
            labels.append(run)
    read = Read(draw, f"*.{form}")
    read.assert_rows(np.concatenate(blocks))
    read.assert_carried({"run": np.concatenate(labels)} if labels else {})


@draws(20)
def test_damage_to_an_npz_is_a_message(draw):
    np.savez_compressed("x.npz", x=(x := draw.numbers((30, 4), "f8")))
    data = bytearray(Path("x.npz").read_bytes())
    for _ in range(20):
        damaged = data.copy()
        damaged[-draw.integer(1, 80)] = draw.one(0, 1, 127, 255)
        Path("x.npz").write_bytes(damaged)
        try:
            read = Read(draw, "x.npz")
        except dpca.InputError:
            continue
        read.assert_rows(x)
