"""The CF conventions, by which a variable's attributes say what its stored numbers stand for."""

from __future__ import annotations

import json
import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dpca.linalg import Array
from dpca.sources.source import wide_float

_PACKING_KEYS = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
_GAP_KEYS = ("_FillValue", "missing_value")
_VALID_KEYS = ("valid_range", "valid_min", "valid_max")
_DEFAULT_FILLS = {"f4": 15 * 2.0**119, "f8": 15 * 2.0**119, "i2": -32767, "i4": -2147483647}
_DEFAULT_FILLS |= {"i8": 2 - 2**63, "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2}
_ROUNDING = np.timedelta64(1, "ms")
_ABOUT_OTHER_ARRAYS = ("coordinates", "bounds", "grid_mapping")

_warnings_lock = threading.Lock()
"""The filters of warnings are shared by all threads."""


@dataclass(frozen=True)
class Packing:
    """This says how a variable is packed and masked."""

    stored: np.dtype[Any]
    scale: float | None
    offset: float | None
    missing: tuple[Any, ...]
    """These stored values stand for a gap."""
    other_sign: bool
    """It is true if signed integers stand for unsigned ones, or the reverse."""
    valid: tuple[float, float] | None
    """These are the least and the greatest valid value, before scaling."""

    @classmethod
    def of(cls, attributes: Mapping[str, Any], stored: np.dtype[Any]) -> Packing | None:
        if stored.kind not in "iuf":
            return None
        scale, offset, fill, missing, unsigned = map(attributes.get, _PACKING_KEYS)
        other_sign = (stored.kind, str(unsigned).lower()) in (("i", "true"), ("u", "false"))
        marks = (_as_stored(m, stored, other_sign) for m in (*_numbers(fill), *_numbers(missing)))
        valid = _valid_range(attributes, stored, other_sign)
        packing = cls(
            stored, scale, offset, tuple(m for m in marks if m is not None), other_sign, valid
        )
        return None if packing == cls(stored, None, None, (), False, None) else packing

    @property
    def identity(self) -> str:
        """Spell the packing for the fingerprints that DESTs hold. The spelling must not change."""
        kind = self.stored.kind if self.other_sign else ""
        signed = "signed" if kind == "u" else ""
        return (
            f"Packing(scale={self.scale!r}, offset={self.offset!r}, missing={self.missing!r}, "
            f"unsigned={kind == 'i'}){signed}{self.valid or ''}"
        )

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.stored if self.scale is None and self.offset is None else np.dtype(np.float64)

    def is_marked_missing(self, values: Array) -> Array:
        return np.isin(values, np.array(self.missing, object).astype(self.stored))

    def decode(self, values: Array) -> Array:
        absent = self.is_marked_missing(values)
        kind = self.dtype.newbyteorder("=") if self.dtype.kind == "f" else wide_float(values)
        decoded = values.astype(kind)
        if self.other_sign:
            decoded = _with_other_sign(decoded, self.stored)
        if self.valid is not None:
            with np.errstate(over="ignore"):
                absent |= (decoded < self.valid[0]) | (decoded > self.valid[1])
        decoded[absent] = np.nan
        return self._scaled(decoded)

    def _scaled(self, values: Array) -> Array:
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def fill_is_missing(fill: Any, packing: Packing | None) -> bool:
    """Tell whether the fill value stands for a gap, as an absent chunk then does too."""
    value = fill if packing is None else packing.decode(np.array([fill], packing.stored))[0]
    return bool(value != value)


def default_fill(stored: np.dtype[Any]) -> np.generic | None:
    """Give the value with which NetCDF fills what was never written. No attribute names it."""
    fill = _DEFAULT_FILLS.get(stored.str[1:])
    return None if fill is None else stored.type(fill)


def gap_marker(dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    """Give a type that holds these values and gaps, and the value that marks a gap in it.

    Floats would round long integers, such as ids, so those keep their type and get a fill value.
    """
    if _is_long_integer(dtype):
        return dtype, np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return np.dtype(float if dtype.kind in "biuf" else object), np.nan


def _is_long_integer(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 8


def is_masked_integer(attributes: Mapping[str, Any], stored: np.dtype[Any]) -> bool:
    """Tell whether these are long integers that stand for themselves, but for their gaps."""
    coding = {key: value for key, value in attributes.items() if key not in _GAP_KEYS}
    return _is_long_integer(stored) and not is_coded(coding)


def without_packing(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {key: v for key, v in attributes.items() if key not in (*_PACKING_KEYS, *_VALID_KEYS)}


def unpacked_attributes(
    attributes: Mapping[str, Any], encoding: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Give the attributes of a variable that xarray has unpacked.

    It leaves the valid range in the packed units.
    """
    stored = np.dtype(encoding.get("dtype", float))
    packing = Packing.of({**encoding, **attributes}, stored)
    if packing is None or packing.valid is None or attributes.keys() & set(_PACKING_KEYS):
        return attributes
    edges = np.add(packing.valid, [-0.5, 0.5] if stored.kind != "f" else 0)
    others = {key: value for key, value in attributes.items() if key not in _VALID_KEYS}
    return others | {"valid_range": sorted(packing._scaled(edges).tolist())}


def _numbers(attribute: Any) -> list[Any]:
    values = np.ravel([] if attribute is None else attribute)
    try:
        return list(values if values.dtype.kind in "iuf" else values.astype(float))
    except (TypeError, ValueError):
        return []


def _as_stored(mark: Any, stored: np.dtype[Any], other_sign: bool) -> Any:
    """Give a number in the stored type, or None if no stored value can equal it."""
    if stored.kind == "f":
        return mark if abs(float(mark)) <= float(np.finfo(stored).max) or np.isinf(mark) else None
    if not float(mark).is_integer():
        return None
    low = np.iinfo(stored).min
    high = np.iinfo(stored).max
    span = 2 ** (8 * stored.itemsize)
    if low <= int(mark) <= high:
        return mark
    return (int(mark) - low) % span + low if other_sign and -span // 2 <= int(mark) < span else None


def _with_other_sign(values: Array, stored: np.dtype[Any]) -> Array:
    span = 2.0 ** (8 * stored.itemsize)
    if stored.kind == "i":
        return np.where(values < 0, values + span, values)
    return np.where(values >= span / 2, values - span, values)


def _valid_range(
    attributes: Mapping[str, Any], stored: np.dtype[Any], other_sign: bool
) -> tuple[float, float] | None:
    both, low, high = (_numbers(attributes.get(key)) for key in _VALID_KEYS)
    low = both[:1] if len(both) == 2 else low[:1]
    high = both[1:] if len(both) == 2 else high[:1]
    if not (given := low + high):
        return None
    edges = np.array([*(low or [-np.inf]), *(high or [np.inf])], float)
    scale = attributes.get("scale_factor")
    offset = attributes.get("add_offset")
    if stored.kind != "f" and (scale or offset) and isinstance(given[0], np.floating):
        # Floats cannot be of the packed type, so they are in the unpacked units.
        edges = np.sort(np.rint((edges - (offset or 0)) / (scale or 1)))
    elif other_sign:
        edges = _with_other_sign(edges, stored)
    return float(edges[0]), float(edges[1])


def own_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Give the attributes as JSON can hold them, without those that name other arrays."""
    plain = json.loads(json.dumps(dict(attributes), default=_plain))
    return {k: v for k, v in plain.items() if k not in _ABOUT_OTHER_ARRAYS and v == v}


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def is_coded(attributes: Mapping[str, Any]) -> bool:
    """Tell whether the numbers stand for dates or durations, or are packed."""
    return is_time(attributes) or any(attributes.get(key) is not None for key in _PACKING_KEYS)


def is_time(attributes: Mapping[str, Any]) -> bool:
    """Tell whether the numbers stand for dates or durations."""
    return " since " in str(attributes.get("units")) or _is_duration(attributes)


def _is_duration(attributes: Mapping[str, Any]) -> bool:
    return str(attributes.get("dtype")).startswith("timedelta64")


def decoded(values: Array, attributes: Mapping[str, Any]) -> Array:
    """Decode labels as xarray does. Dates are in microseconds, which reach from year 1 to 9999."""
    if not is_coded(attributes) or values.dtype.kind not in "iuf":
        return values
    import xarray as xr

    coded = xr.Dataset({"labels": ("row", values, dict(attributes))})
    times = xr.coders.CFDatetimeCoder(time_unit="us")
    durations = None if _is_duration(attributes) else False
    # xarray warns where it falls back on cftime's dates, which serve as well here.
    with _warnings_lock, warnings.catch_warnings(action="ignore"):
        labels = xr.decode_cf(coded, decode_times=times, decode_timedelta=durations)["labels"]
        return np.asarray(labels.to_numpy())


def encoded_times(times: Array, attributes: Mapping[str, Any]) -> Array:
    """Encode times in the units and the calendar of `attributes`."""
    import xarray as xr

    coding = {key: attributes[key] for key in ("units", "calendar") if key in attributes}
    numbers = xr.conventions.encode_cf_variable(
        xr.Variable("row", times, {}, coding | {"dtype": "f8"})
    )
    are_dates = " since " in str(numbers.attrs.get("units"))
    if not are_dates or np.any(abs(decoded(numbers.to_numpy(), attributes) - times) > _ROUNDING):
        raise ValueError("they are not times of that calendar")
    return np.asarray(numbers)
