"""Write datasets/embedded/*.parquet. Needs matplotlib, for its fonts.

The files are committed because FreeType versions rasterise differently, and fingerprints
depend on the stored bytes. Replacing them changes every episode on the embedded data.
"""

import hashlib
import io
import unicodedata
from pathlib import Path

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fontTools.ttLib import TTFont
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_digits

TARGET = Path(__file__).parent.parent / "datasets" / "embedded"
SIDE, INK_SIDE = 48, 38
LOOK_ALIKE_CORRELATION, LOOK_ALIKE_FACES = 0.9, 4
# Look-alikes that the correlation misses (model-labelled, from a contact sheet).
LOOK_ALIKES = "opĸøıǀŊɑɜɤɺɾɸƐƷϙϛϚςʋɩȷþœ"
SPLIT_CYCLE = ("train", "train", "train", "val", "test")
Row = tuple[Image.Image, str, str, str]  # image, path, class, split


def render(character: str, font: ImageFont.FreeTypeFont) -> Image.Image:
    """Black on white, with the ink centred and scaled to one size."""
    canvas = Image.new("L", (480, 480))
    ImageDraw.Draw(canvas).text((240, 240), character, fill=255, font=font, anchor="mm")
    ink = ImageOps.contain(canvas.crop(canvas.getbbox()), (INK_SIDE, INK_SIDE), Image.Resampling.LANCZOS)
    tile = Image.new("L", (SIDE, SIDE))
    tile.paste(ink, ((SIDE - ink.width) // 2, (SIDE - ink.height) // 2))
    return ImageOps.posterize(tile, 4).point(lambda level: 255 - level * 17 // 16)


def is_plain(character: str) -> bool:
    """A letter, digit or symbol that is no accented, raised or joined form of another."""
    kind = unicodedata.category(character)
    # Small Cyrillic letters are shrunken capitals when upright, and Latin shapes in italics.
    unwanted = unicodedata.name(character, "").startswith(("BOX DRAWINGS", "CYRILLIC SMALL"))
    return kind in ("Lu", "Ll", "Lo", "Nd", "Sm", "Sc", "So") and not (
        unwanted or unicodedata.decomposition(character) or character in LOOK_ALIKES
    )


def glyphs() -> list[Row]:
    folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    faces = sorted([*folder.glob("DejaVu*.ttf"), *folder.glob("STIXGeneral*.ttf")])
    faces = [face for face in faces if "Display" not in face.name]
    fonts = [ImageFont.truetype(face, 160) for face in faces]
    shared = set.intersection(*(set(TTFont(face).getBestCmap()) for face in faces))

    kept: dict[str, list[Image.Image]] = {}
    shapes = []
    for character in filter(is_plain, map(chr, sorted(shared))):
        tiles = [render(character, font) for font in fonts]
        shape = np.stack([np.asarray(tile.reduce(2), dtype=float).ravel() for tile in tiles])
        shape -= shape.mean(axis=1, keepdims=True)
        shape /= np.linalg.norm(shape, axis=1, keepdims=True)
        alike_faces = [((shape * other).sum(axis=1) > LOOK_ALIKE_CORRELATION).sum() for other in shapes]
        distinct_faces = len({tile.tobytes() for tile in tiles})
        if max(alike_faces, default=0) < LOOK_ALIKE_FACES and distinct_faces == len(faces):
            kept[character] = tiles
            shapes.append(shape)

    rows = []
    shuffled = sorted(kept, key=lambda character: hashlib.sha256(character.encode()).digest())
    for position, character in enumerate(shuffled):
        name = unicodedata.name(character).lower()
        # Digits are never trained on, so that the `digits` dataset stays unseen.
        split = "test" if character.isdigit() else SPLIT_CYCLE[position % len(SPLIT_CYCLE)]
        tiles = kept[character]
        rows += [(tile, f"{name}/{face.stem}.png", name, split) for face, tile in zip(faces, tiles, strict=True)]
    return rows


def digits() -> list[Row]:
    data = load_digits()
    tiles = np.rint(255 - data.images * (255 / 16)).astype(np.uint8)
    return [
        (Image.fromarray(tile), f"{label}/{number:04}.png", str(label), "test")
        for number, (tile, label) in enumerate(zip(tiles, data.target, strict=True))
    ]


def write(name: str, rows: list[Row]) -> None:
    records = []
    for image, path, class_name, split in rows:
        stored = io.BytesIO()
        image.save(stored, "PNG", optimize=True)
        records.append({"image": {"bytes": stored.getvalue(), "path": path}, "class_name": class_name, "split": split})
    pq.write_table(pa.Table.from_pylist(records), TARGET / f"{name}.parquet", compression="zstd")


if __name__ == "__main__":
    write("glyphs", glyphs())
    write("digits", digits())
