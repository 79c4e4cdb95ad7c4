"""Datasets as checked arrays in one layout. Torch is imported only for a download."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from .userdata import KEYS, read_folders, read_npz

# What is subtracted from raw pixels, and what they are divided by. MNIST goes to
# [0, 1], and CIFAR-100 is standardised as in Avalanche's SplitCIFAR100.
_STATISTICS = {
    "mnist": np.array([[0.0], [255.0]]),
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

    def statistics(self) -> np.ndarray:
        """Mean and standard deviation of each channel, or feature, in training."""
        if self.name in _STATISTICS:
            return _STATISTICS[self.name]
        channels = self.x[: self.train_size].swapaxes(0, 1)
        pairs = [(c.mean(dtype=float), c.std(dtype=float) or 1.0) for c in channels]
        return np.array(pairs).T

    def options(self, tasks: int | None, model: str | None) -> dict[str, Any]:
        """The part of a configuration that depends on the data."""
        if tasks is None:
            tasks = 10 if self.name == "cifar100" else max(2, min(5, self.classes // 2))
        if tasks > self.classes:
            raise ValueError(f"{tasks} tasks are more than the {self.classes} classes")
        image = self.x.ndim == 4 and min(self.x.shape[2:]) >= 4
        model = model or ("cnn" if image and self.x.shape[1] > 1 else "mlp")
        if model != "mlp" and not image:
            raise ValueError(
                f"{model} needs images of at least 4×4, and the samples have shape "
                f"{self.x.shape[1:]}"
            )
        return dict(
            dataset=self.name, data_sha256=self.sha256, tasks=tasks, model=model
        )


def load_data(dataset: str, root: Path) -> Data:
    """A named dataset, kept under ``root``, or the user's own at a path."""
    root, path = root.expanduser(), Path(dataset).expanduser()
    if dataset == "digits":
        return _checked(dataset, _digits())
    if dataset == "cifar100" and (root / "cifar100.npz").exists():
        return _checked(dataset, read_npz(root / "cifar100.npz"))
    if dataset in _DOWNLOADS:
        return _checked(dataset, _download(dataset, root))
    if path.is_dir():  # the slash keeps a folder called mnist from passing for MNIST
        return _checked(f"{path.resolve().name}/", read_folders(path))
    if path.exists():
        name = path.name if path.suffix else f"{path.name}.npz"
        return _checked(name, read_npz(path))
    raise ValueError(f"{dataset} is not digits, mnist, cifar100, or an existing path")


def _digits() -> list[np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y = digits.images, digits.target
    test = np.random.RandomState(0).permutation(len(y)) < len(y) // 4
    return [x[~test], y[~test], x[test], y[test]]


def _download(dataset: str, root: Path) -> list[np.ndarray]:
    import torchvision

    cls, files = _DOWNLOADS[dataset]
    try:
        splits = [
            getattr(torchvision.datasets, cls)(root, train=train, download=True)
            for train in (True, False)
        ]
    except (OSError, RuntimeError, ValueError, AssertionError) as error:
        cause = " ".join(str(error).split())[:120]
        raise ValueError(
            f"could not download or read {dataset} ({cause}): put "
            f"{files.format(root=root)}, or choose another --data-root"
        ) from None
    return [np.asarray(part) for s in splits for part in (s.data, s.targets)]


def _samples(key: str, x: np.ndarray) -> np.ndarray:
    if x.dtype.kind not in "buif":
        raise ValueError(f"{key} must hold real numbers, not {x.dtype}")
    if not 2 <= x.ndim <= 4 or not x.size:
        raise ValueError(f"{key} must hold flat samples or images, not shape {x.shape}")
    if x.dtype != np.uint8:
        with np.errstate(over="ignore"):
            x = x.astype(np.float32)
        if not np.isfinite(x).all():
            row = np.argwhere(~np.isfinite(x))[0, 0]
            raise ValueError(f"{key} has NaN or infinity, first in sample {row}")
    if x.ndim == 3:
        return x[:, None]
    return x.transpose(0, 3, 1, 2) if x.ndim == 4 and x.shape[3] < x.shape[1] else x


def _labels(key: str, y: np.ndarray, count: int) -> np.ndarray:
    if y.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"{key} has shape {y.shape}, and x{key[1:]} has {count} samples: the "
            f"lengths must match, with one label a sample"
        )
    if y.dtype.kind in "SU":
        return y.ravel().astype(str)
    if y.dtype.kind not in "buif" or not (np.isfinite(y) & (y == y.round())).all():
        raise ValueError(
            f"{key} has NaN or labels that are not whole numbers or strings"
        )
    return y.ravel().astype(np.int64)


def _checked(name: str, arrays: Sequence[np.ndarray]) -> Data:
    xs = [_samples(key, x) for key, x in zip(KEYS[::2], arrays[::2])]
    ys = [_labels(k, y, len(x)) for k, y, x in zip(KEYS[1::2], arrays[1::2], xs)]
    if xs[0].shape[1:] != xs[1].shape[1:]:
        raise ValueError(
            f"the samples of x_train have shape {arrays[0].shape[1:]}, and those of "
            f"x_test {arrays[2].shape[1:]}"
        )
    train, test = (set(y.tolist()) for y in ys)
    for lone, where in (test - train, "training"), (train - test, "test"):
        if lone:
            raise ValueError(f"class {min(lone)!r} has no {where} samples")
    labels = np.concatenate(ys)
    if labels.dtype.kind == "U" and all(label.isdecimal() for label in train):
        numbers = labels.astype(np.int64)  # so that folder 10 comes after folder 9
        labels = numbers if len(set(numbers)) == len(train) else labels
    y = np.unique(labels, return_inverse=True)[1].astype(np.int64)
    x = np.ascontiguousarray(np.concatenate(xs))
    digest = hashlib.sha256(f"{x.shape} {x.dtype} {len(xs[0])}".encode())
    digest.update(x.data)
    digest.update(y.data)
    return Data(name, x, y, len(xs[0]), len(train), digest.hexdigest()[:16])
