"""Reading the user's own data from folders of images."""

from __future__ import annotations

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .limits import MAX_VALUES, check_limit

MAX_SIDE = 64  # larger images are scaled down
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx")
_ORIENTATION = 0x0112  # in EXIF


class _Notes(defaultdict):
    """The files that lost something, by what they lost. Each kind is one warning."""

    def warn(self) -> None:
        for what, files in self.items():
            count = len(set(files))
            warnings.warn(f"{what}: {count:,}, such as {files[0]}", stacklevel=1)


def read_folders(root: Path) -> list[np.ndarray]:
    """Read images and labels from ``train/<class>/``, and then from ``test/``.

    Images are cropped and scaled to the commonest size, at most ``MAX_SIDE`` a side.
    """
    notes = _Notes(list)
    try:
        splits = {name: _image_files(root / name, notes) for name in ("train", "test")}
        for other in _visible(root):
            if other.is_dir() and other.name.lower() not in splits:
                notes["folders besides train/ and test/, left out"].append(other)
        files = [*splits["train"], *splits["test"]]
        images = _read_images(root, files, notes)
    finally:
        notes.warn()
    if (images == images[:, :1]).all():  # grey, though saved as colour
        images = images[:, :1]
    labels = np.array([file.relative_to(root).parts[1] for file in files])
    count = len(splits["train"])
    return [images[:count], labels[:count], images[count:], labels[count:]]


def _visible(folder: Path) -> list[Path]:
    return [
        entry
        for entry in sorted(folder.iterdir())
        if not entry.name.startswith(".") and entry.name.lower() not in _CLUTTER
    ]


def _files_under(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Walk a folder. Links are followed, unless they lead back to one above."""
    if folder.resolve() not in above:
        for entry in _visible(folder):
            if entry.is_dir():
                yield from _files_under(entry, above | {folder.resolve()})
            else:
                yield entry


def _image_files(split: Path, notes: _Notes) -> list[Path]:
    if not split.is_dir():
        raise ValueError(f"{split.parent} has no folder {split.name}/")
    readable = {e for e, f in Image.registered_extensions().items() if f in Image.OPEN}
    files = []
    for file in _files_under(split):
        if file.parent == split:
            notes["files outside a class folder, left out"].append(file)
        elif file.suffix.lower() in readable:
            files.append(file)
        else:
            kind = file.suffix.lower() or "suffixless"
            notes[f"{kind} files, which cannot be read as images, left out"].append(
                file
            )
    classes = {file.relative_to(split).parts[0] for file in files}
    for folder in _visible(split):
        if folder.is_dir() and folder.name not in classes:
            notes["class folders without an image, left out"].append(folder)
    if not files:
        raise ValueError(f"{split} has no images in folders named after their classes")
    return files


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {file}: {error}") from None


def _describe(file: Path, notes: _Notes) -> tuple[tuple[int, int], bool]:
    """Read the upright size, and whether the image has colour channels."""
    with _opened(file) as image:
        colour = Image.getmodebase(image.mode) != "L"
        if colour and ";16" in str(getattr(image, "tile", "")):
            notes["16-bit colour images, read as 8-bit"].append(file)
        if getattr(image, "n_frames", 1) > 1 and image.format != "MPO":
            notes["images of several frames, of which the first is read"].append(file)
        if image.getexif().get(_ORIENTATION, 1) > 4:  # some formats turn as they load
            return ImageOps.exif_transpose(image).size, colour
        return image.size, colour


def _read_images(root: Path, files: list[Path], notes: _Notes) -> np.ndarray:
    sizes, colours = zip(*(_describe(file, notes) for file in files))
    width, height = Counter(sizes).most_common(1)[0][0]
    scale = min(1, MAX_SIDE / max(width, height))
    size = max(1, round(width * scale)), max(1, round(height * scale))
    mode = "RGB" if any(colours) else "L"
    values = len(files) * math.prod(size) * len(mode)
    check_limit(f"{root} has {{}} values", values, MAX_VALUES)
    for file in (file for file, upright in zip(files, sizes) if upright != size):
        notes[f"images cropped or scaled to {size[0]}x{size[1]}"].append(file)

    def on_ground(colour: str) -> tuple[np.ndarray, list[Path]]:
        images = np.stack([_pixels(file, size, mode, colour) for file in files])
        blank = (images == images[:, :, :1, :1]).all((1, 2, 3))
        return images, [file for file, is_blank in zip(files, blank) if is_blank]

    images, blank = on_ground("white")
    if blank:  # white strokes on a transparent ground need a dark one
        images, blank = min(
            (images, blank), on_ground("black"), key=lambda r: len(r[1])
        )
    for file in blank:
        notes["images that are blank"].append(file)
    return images


def _pixels(file: Path, size: tuple[int, int], mode: str, ground: str) -> np.ndarray:
    """Read an image, channels first: as uint8, or as float32 if it has more bits."""
    with _opened(file) as stored:
        image = ImageOps.exif_transpose(stored)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        levels = np.asarray(image, np.float32)
        if image.mode.startswith("I;16"):
            levels = levels / np.float32(257)  # on the scale of 8-bit images
        if image.mode in ("I", "F") or (levels != levels.round()).any():
            grey = np.asarray(ImageOps.fit(Image.fromarray(levels), size))
            return grey[None].repeat(len(mode), 0)
        image = Image.fromarray(levels.astype(np.uint8))
    if image.has_transparency_data:
        paper = Image.new("RGBA", image.size, ground)
        image = Image.alpha_composite(paper, image.convert("RGBA"))
    pixels = np.asarray(ImageOps.fit(image.convert(mode), size))
    return np.atleast_3d(pixels).transpose(2, 0, 1)
