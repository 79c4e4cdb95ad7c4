"""Datasets as checked arrays in one layout. Torch is imported only for a download."""

from __future__ import annotations

import hashlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...results.files import Settings
from .image_folders import read_folders
from .limits import MAX_CLASSES, MAX_VALUES, check_limit
from .npz_files import KEYS, read_npz

# What is subtracted from raw pixels, and what they are divided by. MNIST goes to
# [0, 1], and CIFAR-100 is standardised as in Avalanche's SplitCIFAR100.
_STATISTICS = {
    "mnist": np.array([[0.0], [255.0]]),
    "permuted-mnist": np.array([[0.0], [255.0]]),
    "cifar100": 255 * np.array([[0.5071, 0.4865, 0.4409], [0.2673, 0.2564, 0.2762]]),
}
_DOWNLOADS = {
    "mnist": ("MNIST", "the four unpacked IDX files in {root}/MNIST/raw"),
    "cifar100": ("CIFAR100", "cifar100.npz or cifar-100-python/ in {root}"),
}


@dataclass(frozen=True)
class Data:
    """Training samples, then test samples."""

    name: str
    x: np.ndarray  # (N, features) or (N, channels, height, width), as stored
    y: np.ndarray  # 0 to classes − 1
    train_size: int
    classes: int
    sha256: str

    @property
    def is_permuted(self) -> bool:
        """Tell whether each task has all classes, in its own order of the pixels."""
        return self.name == "permuted-mnist"

    def statistics(self) -> np.ndarray:
        """Compute the training mean and deviation of each channel, or feature."""
        if self.name in _STATISTICS:
            return _STATISTICS[self.name]
        channels = self.x[: self.train_size].swapaxes(0, 1)
        pairs = [(c.mean(dtype=float), c.std(dtype=float) or 1.0) for c in channels]
        return np.array(pairs).T

    def options(self, tasks: int | None, model: str | None) -> Settings:
        """Give the part of a configuration that depends on the data."""
        if tasks is None:
            has_ten = self.name == "cifar100" or self.is_permuted
            tasks = 10 if has_ten else max(2, min(5, self.classes // 2))
        if self.is_permuted:
            check_limit("--tasks makes {} values", tasks * self.x.size, 2 * MAX_VALUES)
        elif tasks > self.classes:
            raise ValueError(f"{tasks} tasks are more than the {self.classes} classes")
        image = self.x.ndim == 4 and min(self.x.shape[2:]) >= 4
        model = model or ("cnn" if image and self.x.shape[1] > 1 else "mlp")
        if model.endswith("mlp"):
            weights = 256 * self.x[0].size
            check_limit(
                "the MLP's first layer would have {} weights", weights, MAX_VALUES
            )
        elif not image:
            raise ValueError(
                f"{model} needs images of at least 4×4, and the samples have shape "
                f"{self.x.shape[1:]}"
            )
        return dict(
            dataset=self.name, data_sha256=self.sha256, tasks=tasks, model=model
        )


def load_data(dataset: str, root: Path) -> Data:
    """Read a named dataset, kept under ``root``, or the user's own at a path."""
    root, path = root.expanduser(), Path(dataset).expanduser()
    if dataset == "digits":
        return _checked(dataset, _digits())
    if dataset == "cifar100" and (root / "cifar100.npz").exists():
        return _checked(dataset, read_npz(root / "cifar100.npz"))
    if dataset == "permuted-mnist":
        return _checked(dataset, _download("mnist", root))
    if dataset in _DOWNLOADS:
        return _checked(dataset, _download(dataset, root))
    if path.is_dir():  # the slash keeps a folder called mnist from passing for MNIST
        return _checked(f"{path.resolve().name}/", read_folders(path))
    if path.exists():
        name = path.name if path.suffix else f"{path.name}.npz"
        return _checked(name, read_npz(path))
    raise ValueError(
        f"{dataset} is not digits, mnist, permuted-mnist, cifar100, or an existing path"
    )


def _digits() -> list[np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = digits.images, digits.target
    test = np.random.RandomState(0).permutation(len(y)) < len(y) // 4
    return [x[~test], y[~test], x[test], y[test]]


def _download(dataset: str, root: Path) -> list[np.ndarray]:
    import torchvision

    name, files = _DOWNLOADS[dataset]

    def arrays(folder: Path, download: bool) -> list[np.ndarray]:
        kind = getattr(torchvision.datasets, name)
        splits = [
            kind(folder, train=train, download=download) for train in (True, False)
        ]
        return [np.asarray(part) for s in splits for part in (s.data, s.targets)]

    try:
        with suppress(RuntimeError):  # it is not where Avalanche downloads to
            return arrays(root / dataset, download=False)
        return arrays(root, download=True)
    except (OSError, RuntimeError, ValueError, AssertionError) as error:
        cause = " ".join(str(error).split())[:120]
        raise ValueError(
            f"could not download or read {dataset} ({cause}): put "
            f"{files.format(root=root)}, or choose another --data-root"
        ) from None


def _samples(key: str, x: np.ndarray) -> np.ndarray:
    """Check the samples, and give them flat or with the channels first."""
    if x.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold real numbers, not {x.dtype}")
    if not 2 <= x.ndim <= 4 or not x.size:
        raise ValueError(f"{key} must hold flat samples or images, not shape {x.shape}")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        row = np.argwhere(~np.isfinite(x))[0, 0]
        raise ValueError(f"{key} has NaN or infinity, first in sample {row}")
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 and x.shape[3] < x.shape[1] else x


def _in_single_precision(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Join both in one array. Move a channel that float32 would round away to zero."""
    x = np.concatenate([train, test])
    if x.dtype == np.uint8:
        return np.ascontiguousarray(x)
    if x.dtype.itemsize >= 4 and x.dtype != np.float32:
        axes = (0, *range(2, x.ndim))
        low, high = (f(train, axes, keepdims=True) for f in (np.min, np.max))
        span = high.astype(float) - low
        is_far = (span > 0) & (abs(low.astype(float)) > 1000 * span)
        x = x - np.where(is_far, low, 0) if is_far.any() else x
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    if not np.isfinite(x).all():
        raise ValueError("the samples have values too large for float32")
    return x


def _check_scales(train: np.ndarray, test: np.ndarray) -> None:
    """Warn if, say, only one of the two was divided by 255."""
    train, test = (x[:: max(1, len(x) // 1000)].astype(float) for x in (train, test))
    ratio = test.std() / (train.std() or 1)
    shift = abs(test.mean() - train.mean()) / (train.std() or 1)
    if train.std() and not (1 / 3 < ratio < 3 and shift < 1.5):
        warnings.warn(
            f"the training and test samples are on different scales: {train.min():g} "
            f"to {train.max():g}, and {test.min():g} to {test.max():g}",
            stacklevel=1,
        )


def _labels(key: str, y: np.ndarray, count: int) -> np.ndarray:
    if (
        y.ndim == 2
        and y.shape[0] == count
        and y.shape[1] > 1
        and y.dtype.kind in "buif"
    ):
        if not (np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()):
            raise ValueError(
                f"{key} has {y.shape[1]} columns that are not one-hot labels"
            )
        return y.argmax(1)
    if y.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{key} has shape {y.shape}, and x{key[1:]} has {count} samples: the "
            f"lengths must match, with one label a sample"
        )
    if y.dtype.kind == "S":
        return np.char.decode(y.ravel(), "utf-8", "backslashreplace")
    if y.dtype.kind == "U":
        return y.ravel()
    if (
        y.dtype.kind not in "buif"
        or not (np.isfinite(y) & (y == np.round(y + 0))).all()
    ):
        raise ValueError(
            f"{key} has NaN or labels that are not whole numbers or strings"
        )
    return y.ravel()


def _class_numbers(train: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Number the classes from 0, in the order of their labels."""
    known = np.unique(train)
    check_limit("the labels name {} classes", len(known), MAX_CLASSES)
    in_train, in_test = set(known.tolist()), set(np.unique(test).tolist())
    for lone, where in (in_test - in_train, "training"), (in_train - in_test, "test"):
        if lone:
            raise ValueError(f"class {min(lone)!r} has no {where} samples")
    numbers = np.searchsorted(known, np.concatenate([train, test.astype(train.dtype)]))
    if known.dtype.kind == "U" and all(label.isdecimal() for label in in_train):
        values = [int(label) for label in known]  # so that 10 comes after 9
        if len(set(values)) == len(values):
            numbers = np.argsort(np.argsort(np.array(values, object)))[numbers]
    return numbers.astype(np.int64)


def _checked(name: str, arrays: Sequence[np.ndarray]) -> Data:
    xs = [_samples(key, x) for key, x in zip(KEYS[::2], arrays[::2])]
    ys = [_labels(k, y, len(x)) for k, y, x in zip(KEYS[1::2], arrays[1::2], xs)]
    if xs[0].shape[1:] != xs[1].shape[1:]:
        raise ValueError(
            f"the samples of x_train have shape {arrays[0].shape[1:]}, and those of "
            f"x_test {arrays[2].shape[1:]}"
        )
    y = _class_numbers(*ys)
    x = _in_single_precision(*xs)
    _check_scales(*xs)
    digest = hashlib.sha256(f"{x.shape} {x.dtype} {len(xs[0])}".encode())
    digest.update(x.data)
    digest.update(y.data)
    return Data(name, x, y, len(xs[0]), int(y.max()) + 1, digest.hexdigest()[:16])
