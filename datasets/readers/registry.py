"""Which reader a path belongs to. One claim is read, and two are refused."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from fsbench.core.errors import InputError
from fsbench.datasets.readers import archives, arrays, shards, tables
from fsbench.datasets.readers.files import Tree, folder_of, is_image, printable
from fsbench.datasets.readers.folders import read_folders
from fsbench.datasets.readers.listing import Claim, Listing
from fsbench.datasets.readers.lists import read_lists

_MOST_ILLUSTRATIONS = 20  # in one folder, as a README's pictures are


def claim_image_files(tree: Tree) -> Claim | None:
    """A dataset's own list wins over its folders."""
    if tree.file:
        is_table = tree.file.name.lower().endswith((*tables.SUFFIXES, *tables.WORKBOOKS))
        return Claim("a label table", lambda: _read_image_files(tree), is_sure=False) if is_table else None
    found = list(islice(filter(is_image, tree.below()), _MOST_ILLUSTRATIONS + 1))
    is_sure = len(found) > _MOST_ILLUSTRATIONS or len(set(map(folder_of, found))) > 1 or bool(tree.coop_lists)
    return Claim(f"image files ({''.join(found[:1])})", lambda: _read_image_files(tree), is_sure)


READERS: tuple[Callable[[Tree], Claim | None], ...] = (shards.claim, arrays.claim, claim_image_files)


def read_path(tree: Tree) -> Listing:
    path = tree.file or tree.root
    try:
        # An official archive is made of tables, arrays and folders, which the other readers would claim too.
        claims = archives.claims(tree) or [claim for reader in READERS if (claim := reader(tree))]
        sure = [claim for claim in claims if claim.is_sure]
        if len(sure) > 1:
            raise InputError(
                printable(f"{path} holds both {sure[0].what} and {sure[1].what}. ")
                + "Give the path of one as the --dataset, or leave the other out with --exclude GLOB."
            )
        if not claims:
            raise InputError(
                f"{path} is not a folder, nor a label table or a .parquet, .arrow, .pkl, .npy, .npz or .safetensors "
                "file. If it is an archive, unpack it, and give the folder as the --dataset."
            )
        listing = (sure or claims)[0].read()
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    return replace(listing, hints_used={*listing.hints_used, "labels"}) if tree.options.ignores_tables else listing


def _read_image_files(tree: Tree) -> Listing:
    options = tree.options
    by_folders = not (tree.file or options.tables) and (options.ignores_tables or options.class_depth is not None)
    return (None if by_folders else read_lists(tree)) or read_folders(tree)
