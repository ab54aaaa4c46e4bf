"""Arrays of whole numbers as text: base64 of zlib of little-endian integers. zlib's checksum exposes damage."""

import base64
import zlib

import numpy as np
from numpy.typing import ArrayLike, NDArray

_WIDTHS = {"u1": 1, "u2": 2, "u4": 4}
_FORMAT_1_TYPE = "u2"  # it names no type


def pack(values: ArrayLike) -> str:
    """In the narrowest type that holds them, which is named before a colon."""
    array = np.asarray(values)
    kind = np.min_scalar_type(int(array.max(initial=0))).str[1:]
    return f"{kind}:{pack_as(array, kind)}"


def pack_as(values: ArrayLike, kind: str = _FORMAT_1_TYPE) -> str:
    return base64.b64encode(zlib.compress(np.asarray(values).astype(f"<{kind}").tobytes())).decode()


def unpack(text: str, count: int, counted: str) -> NDArray[np.unsignedinteger]:
    """Exactly `count` values, one for each of the `counted`. No more is ever expanded. The array is read-only."""
    kind, _, encoded = text.rpartition(":")
    kind = kind or _FORMAT_1_TYPE
    if kind not in _WIDTHS:
        raise ValueError("an array has an unknown type")
    size, stream = count * _WIDTHS[kind], zlib.decompressobj()
    try:
        expanded = stream.decompress(base64.b64decode(encoded), size + 1)
    except zlib.error as error:
        raise ValueError(f"an array cannot be expanded ({error})") from error
    if len(expanded) != size or not stream.eof:
        raise ValueError(f"an array does not match the number of {counted}")
    return np.frombuffer(expanded, dtype=f"<{kind}")
