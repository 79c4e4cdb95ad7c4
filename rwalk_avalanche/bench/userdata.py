"""Reading the user's own data: an .npz file, or folders of images."""

from __future__ import annotations

import math
import zipfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

KEYS = ("x_train", "y_train", "x_test", "y_test")
MAX_VALUES = 2**30  # all data is held as float32: 4 GiB
MAX_SIDE = 64  # larger images in folders are scaled down


def _check_size(values: int, source: Path) -> None:
    if values > MAX_VALUES:
        raise ValueError(
            f"{source} has {values:,} values, and the limit is {MAX_VALUES:,} "
            f"(4 GiB as float32)"
        )


def read_npz(path: Path) -> list[np.ndarray]:
    """The arrays named in ``KEYS``. Their size is checked before they are read."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = [Path(name).stem for name in archive.namelist()]
            missing = [key for key in KEYS if key not in names]
            if missing:
                raise ValueError(
                    f"{path} lacks {', '.join(missing)}; it has {', '.join(names)}"
                )
            _check_size(sum(_values(archive, path, key) for key in KEYS), path)
        with np.load(path, allow_pickle=False) as arrays:
            return [arrays[key] for key in KEYS]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from None


def _values(archive: zipfile.ZipFile, path: Path, key: str) -> int:
    with archive.open(f"{key}.npy") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError(
            f"{key} in {path} holds Python objects, which are never unpickled: save it "
            f"as numbers or strings"
        )
    return math.prod(shape)


def _image_files(split: Path) -> list[Path]:
    """The images under the class folders, without hidden files and other clutter."""
    if not split.is_dir():
        raise ValueError(f"{split.parent} has no folder {split.name}/")
    readable = {e for e, f in Image.registered_extensions().items() if f in Image.OPEN}
    files = [
        file
        for folder in sorted(split.iterdir())
        for file in sorted(folder.glob("**/*"))
        if file.suffix.lower() in readable
        and file.is_file()
        and not any(
            p.startswith((".", "__MACOSX")) for p in file.relative_to(split).parts
        )
    ]
    if not files:
        raise ValueError(f"{split} has no images in folders named after their classes")
    return files


def _describe(file: Path) -> tuple[tuple[int, int], bool]:
    """The upright size, and whether the image has colour channels."""
    try:
        with Image.open(file) as image:
            turned = image.getexif().get(0x0112, 1) > 4  # EXIF orientation
            width, height = image.size
            size = (height, width) if turned else (width, height)
            return size, Image.getmodebase(image.mode) != "L"
    except (OSError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {file}: {error}") from None


def _pixels(file: Path, size: tuple[int, int], mode: str) -> np.ndarray:
    try:
        with Image.open(file) as stored:
            image = ImageOps.exif_transpose(stored)
    except OSError as error:
        raise ValueError(f"cannot read the image {file}: {error}") from None
    if image.mode in ("I", "F"):
        raise ValueError(f"{file} has 32-bit pixels: put such data in an .npz file")
    if image.mode.startswith("I;16"):  # convert() would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    pixels = np.asarray(ImageOps.fit(image.convert(mode), size))
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def read_folders(root: Path) -> list[np.ndarray]:
    """The arrays named in ``KEYS``, from ``train/<class>/`` and ``test/<class>/``.

    Images are cropped and scaled to the commonest size, at most ``MAX_SIDE`` a side.
    """
    splits = {name: _image_files(root / name) for name in ("train", "test")}
    sizes, colours = zip(*(_describe(f) for files in splits.values() for f in files))
    width, height = Counter(sizes).most_common(1)[0][0]
    scale = min(1, MAX_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    mode = "RGB" if any(colours) else "L"
    _check_size(len(sizes) * math.prod(size) * len(mode), root)
    arrays = []
    for name, files in splits.items():
        arrays.append(np.stack([_pixels(file, size, mode) for file in files]))
        arrays.append(np.array([f.relative_to(root / name).parts[0] for f in files]))
    if all((x == x[:, :1]).all() for x in arrays[::2]):  # grey, though saved as colour
        arrays[::2] = [x[:, :1] for x in arrays[::2]]
    return arrays
