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
_LEAST_SIDE, _MOST_SIDE = 16, 128  # at which two images are compared
# In grey levels. Real photos at JPEG quality 60 or two thirds of their size stay within these, and distinct ones of one
# class do not come near.
_MOST_BLOCK_CHANGE, _MOST_PIXEL_CHANGE, _MOST_MEAN_CHANGE, _MOST_COLOUR_CHANGE = 6, 32, 6, 8
_ROUNDING = 1.5  # which is all that is left of a fine texture in its thumbnail
_MOST_SHARE = 0.2  # of the picture's own deviation, since two plain pictures differ by few levels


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
            pair = info[[place, other]]
            if not pair["is_lossy"].any() and np.array_equal(*np.sort(pair["size"])):  # nothing changed their pixels
                first, second = (np.asarray(images.open(order[one])) for one in (place, other))
                is_copy = np.array_equal(*pair["thumbnail"]) and np.array_equal(first, second)
            else:
                is_copy = _are_close(pair["thumbnail"][0], pair["thumbnail"][1], _ROUNDING) and _is_same_photo(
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
    smaller = map(min, first.size, second.size)
    width, height = (min(side, _MOST_SIDE, max(side // 2, _LEAST_SIDE)) for side in smaller)
    greys = [np.asarray(one.convert("L").resize((width, height), Image.Resampling.BILINEAR)) for one in (first, second)]
    colours = [np.asarray(one.resize((2, 2), Image.Resampling.BOX), dtype=np.float32) for one in (first, second)]
    return _are_close(greys[0], greys[1]) and bool(np.abs(colours[0] - colours[1]).max() <= _MOST_COLOUR_CHANGE)


def _are_close(first: NDArray[np.uint8], second: NDArray[np.uint8], slack: float = 0) -> bool:
    change, most = first.astype(np.float32) - second, min(_MOST_MEAN_CHANGE, _MOST_SHARE * float(first.std()))
    return bool(np.abs(change).max() <= _MOST_PIXEL_CHANGE and np.sqrt(np.mean(change**2)) < most + slack)
