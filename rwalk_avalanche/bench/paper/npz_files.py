"""Reading the user's own data from an .npz file."""

from __future__ import annotations

import math
import warnings
import zipfile
import zlib
from pathlib import Path

import numpy as np

from .limits import MAX_VALUES, check_limit

KEYS = ("x_train", "y_train", "x_test", "y_test")


def read_npz(path: Path) -> list[np.ndarray]:
    """Read the arrays named in ``KEYS``, in any case, after checking their size."""
    if path.suffix.lower() in (".csv", ".tsv", ".txt", ".xls", ".xlsx"):
        raise ValueError(
            f"{path} is a table (CSV or spreadsheet), which is not read: save its "
            f"columns with numpy.savez(file, {', '.join(f'{k}=...' for k in KEYS)})"
        )
    try:
        with zipfile.ZipFile(path) as archive:
            stored = [Path(name).stem for name in archive.namelist()]
            names = _match_names(path, stored)
            values = sum(_count_values(archive, path, name) for name in names)
            check_limit(f"{path} has {{}} values", values, MAX_VALUES)
        with np.load(path, allow_pickle=False) as arrays:
            found = [arrays[name] for name in names]
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
        raise ValueError(f"{path} is not a readable .npz file: {error}") from None
    if unused := [name for name in stored if name not in names]:
        warnings.warn(f"{path}: {', '.join(unused)} not used", stacklevel=1)
    return found


def _match_names(path: Path, stored: list[str]) -> list[str]:
    by_key = {**{name.lower(): name for name in stored}, **{n: n for n in stored}}
    missing = [key for key in KEYS if key not in by_key]
    if missing:
        raise ValueError(
            f"{path} lacks {', '.join(missing)}; it has {', '.join(stored)}"
        )
    return [by_key[key] for key in KEYS]


def _count_values(archive: zipfile.ZipFile, path: Path, name: str) -> int:
    with archive.open(f"{name}.npy") as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError(
            f"{name} in {path} holds Python objects, which are never unpickled: save "
            f"it as numbers or strings"
        )
    return math.prod(shape)
