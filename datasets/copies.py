"""Finding the photos that were only encoded again or resized.

This is stricter than the search for near copies in `scan.py`, because what it finds is left out.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsbench.core.cache import cached_json, digest
from fsbench.datasets.image_info import ImageInfo, info_key
from fsbench.datasets.images import Images, known_info

_VERSION = 1
_NEIGHBOURS = 16
_MOST_SIDE = 128
# In grey levels: between the means of a thumbnail's 16 blocks, and then between pixels at half the smaller size.
_MOST_BLOCK_CHANGE, _MOST_PIXEL_CHANGE, _MOST_COLOUR_CHANGE = 6, 40, 8
_MOST_CHANGE = 0.1  # the root mean square, as a share of the picture's own deviation


def originals(images: Images) -> NDArray[np.int64]:
    """[len]: for each image, the position of the best copy of its photo: the largest, and lossless if one is."""
    _, first, distinct_of = np.unique(images.ids, return_index=True, return_inverse=True)
    distinct, best = images.select(first), np.arange(len(first))
    info = known_info(distinct)[0]
    if info["size"].any():  # the rows of an array have one size and no encoding
        for copy, original in cached_json(
            "copies", digest("originals", _VERSION, info_key(), distinct.digest), lambda: _search(distinct, info)
        ):
            best[copy] = original
    return np.asarray(first[best[distinct_of]])


def _search(images: Images, info: ImageInfo) -> list[tuple[int, int]]:
    from scipy.spatial import KDTree

    order = np.lexsort((info["is_lossy"], -info["size"].prod(axis=1, dtype=np.int64)))
    order = order[info["size"][order, 0] > 0]
    info = info[order]
    blocks = info["thumbnail"].reshape(-1, 4, 3, 4, 3).mean(axis=(2, 4)).reshape(-1, 16)
    near = KDTree(blocks).query(blocks, _NEIGHBOURS, p=np.inf, distance_upper_bound=_MOST_BLOCK_CHANGE)[1]
    opened = lru_cache(2 * _NEIGHBOURS)(lambda place: _shrunk(images.open(order[place])))
    best = np.arange(len(order))
    for place in np.flatnonzero(near.min(axis=1) < best).tolist():
        # Each is compared with an original, so that the frames of a slow video do not chain into one.
        for other in sorted(set(best[near[place][near[place] < place]].tolist())):
            first, second = info[place], info[other]
            is_exact = not (first["is_lossy"] or second["is_lossy"]) and sorted(first["size"]) == sorted(second["size"])
            if is_exact:  # nothing can have changed their pixels
                is_copy = (
                    np.array_equal(first["thumbnail"], second["thumbnail"])
                    and images.open(order[place]).tobytes() == images.open(order[other]).tobytes()
                )
            else:
                is_copy = _are_close(first["thumbnail"], second["thumbnail"], 2 * _MOST_CHANGE) and _is_same_photo(
                    opened(place), opened(other)
                )
            if is_copy:
                best[place] = other
                break
    return [(int(order[place]), int(order[best[place]])) for place in np.flatnonzero(best != np.arange(len(order)))]


def _shrunk(image: Image.Image) -> Image.Image:
    return image.resize(
        (min(image.width, 4 * _MOST_SIDE), min(image.height, 4 * _MOST_SIDE)), Image.Resampling.BILINEAR
    )


def _is_same_photo(first: Image.Image, second: Image.Image) -> bool:
    """At half the smaller's size, where neither an encoder's noise nor the choice of a filter is left."""
    width, height = (
        max(1, min(_MOST_SIDE, *(side // 2 for side in sides))) for sides in zip(first.size, second.size, strict=True)
    )
    greys = [np.asarray(one.convert("L").resize((width, height), Image.Resampling.BILINEAR)) for one in (first, second)]
    colours = [np.asarray(one.resize((2, 2), Image.Resampling.BOX), dtype=np.float32) for one in (first, second)]
    return _are_close(greys[0], greys[1], _MOST_CHANGE) and bool(
        np.abs(colours[0] - colours[1]).max() <= _MOST_COLOUR_CHANGE
    )


def _are_close(first: NDArray[np.uint8], second: NDArray[np.uint8], share: float) -> bool:
    change = first.astype(np.float32) - second
    return bool(np.abs(change).max() <= _MOST_PIXEL_CHANGE and np.sqrt(np.mean(change**2)) < share * first.std())
