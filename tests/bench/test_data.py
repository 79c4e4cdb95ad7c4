import runpy
import urllib.error
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from avalanche.benchmarks import PermutedMNIST, SplitCIFAR100, SplitMNIST
from avalanche.benchmarks.classic import ccifar100
from avalanche.models import IncrementalClassifier
from helpers import strategy
from PIL import Image
from sample_files import ROOT, pixels, write_mnist
from torch import nn

from rwalk_avalanche import ExemplarReplayPlugin, RWalkPlugin, rwalk_metrics
from rwalk_avalanche.bench.cli import main
from rwalk_avalanche.bench.paper.data import load_data
from rwalk_avalanche.bench.paper.recipes import make_config
from rwalk_avalanche.bench.paper.session import make_strategy
from rwalk_avalanche.bench.paper.streams import held_out, make_benchmark


def runners(data, **options):
    """The runner's benchmark on this data."""
    base = dict(recipe="paper", validation=False, device="cpu", bf16=False)
    config = make_config(
        {**base, **data.options(None, None), **options}, "vanilla", "multi", 0, 0
    )
    return make_benchmark(data, config)


def assert_same_streams(benchmark, theirs):
    for name in "train", "test":
        ours = benchmark.streams[name]
        assert len(ours) == len(theirs.streams[name])
        for mine, other in zip(ours, theirs.streams[name]):
            assert mine.classes_in_this_experience == sorted(
                other.classes_in_this_experience
            )
            x, y, _ = torch.utils.data.default_collate(list(mine.dataset))
            samples = sorted(other.dataset.eval(), key=lambda sample: sample[1])
            labels, order = y.sort(stable=True)
            assert labels.tolist() == [sample[1] for sample in samples]
            torch.testing.assert_close(x[order], torch.stack([v[0] for v in samples]))


@pytest.mark.parametrize("seed", [None, 4])
def test_mnist_equals_split_mnist(tmp_path, seed):
    write_mnist(tmp_path)
    order = dict(seed=seed, shuffle=seed is not None)
    theirs = SplitMNIST(5, **order, eval_transform=None, dataset_root=tmp_path)
    assert_same_streams(
        runners(load_data("mnist", tmp_path), class_order_seed=seed), theirs
    )


class SmallCIFAR(torchvision.datasets.CIFAR100):
    def __init__(self, root=None, train=True, download=False):
        self.transform = self.target_transform = None
        self.data, self.targets = pixels(200, 32, 32, 3, seed=train), [*range(100)] * 2


@pytest.fixture
def split_cifar(monkeypatch):
    small = SmallCIFAR(train=True), SmallCIFAR(train=False)
    monkeypatch.setattr(ccifar100, "get_cifar100_dataset", lambda root: small)
    return SplitCIFAR100(10, shuffle=False)


def test_cifar_equals_split_cifar100_from_either_source(
    tmp_path, split_cifar, monkeypatch
):
    monkeypatch.setattr(torchvision.datasets, "CIFAR100", SmallCIFAR)
    downloaded = load_data("cifar100", tmp_path)
    assert_same_streams(runners(downloaded), split_cifar)
    train, test = SmallCIFAR(), SmallCIFAR(train=False)
    monkeypatch.delattr(torchvision.datasets, "CIFAR100")
    arrays = dict(
        x_train=train.data, y_train=train.targets, x_test=test.data, y_test=test.targets
    )
    np.savez(tmp_path / "cifar100.npz", **arrays)
    assert load_data("cifar100", tmp_path).sha256 == downloaded.sha256


def test_the_cifar_example_trains_as_the_runner_does(
    tmp_path, split_cifar, monkeypatch, capsys
):
    monkeypatch.setattr("sys.argv", ["split_cifar100.py", "--steps", "1"])
    example = runpy.run_path(ROOT / "docs/examples/split_cifar100.py", None, "__main__")
    assert capsys.readouterr().out.splitlines()[-1].startswith("10 0.")

    monkeypatch.setattr(torchvision.datasets, "CIFAR100", SmallCIFAR)
    data = load_data("cifar100", tmp_path)
    options = dict(recipe="tuned", validation=False, device="cpu", bf16=False, steps=3)
    options.update(data.options(None, None))
    config = make_config(options, "rwalk", "single", 25, 0)
    benchmark, weights = make_benchmark(data, config), []
    for make in (
        lambda: example["make_strategy"](3),
        lambda: make_strategy(config, data, benchmark, lambda share: None),
    ):
        torch.manual_seed(0)
        learner = make()
        learner.train(benchmark.train_stream[:2], reset_optimizer_state=True)
        weights.append(list(learner.model.parameters()))
    torch.testing.assert_close(*weights)


@pytest.mark.filterwarnings("ignore:rwalk_metrics")
def test_the_plugins_on_avalanches_split_cifar100(split_cifar):
    def model():
        return nn.Sequential(
            nn.Conv2d(3, 4, 8, 8), nn.Flatten(), IncrementalClassifier(64)
        )

    rwalk, replay, metrics = RWalkPlugin(), ExemplarReplayPlugin(1), rwalk_metrics()
    s = strategy(
        [rwalk, replay], model, metrics=metrics, train_epochs=1, train_mb_size=16
    )
    s.train(split_cifar.train_stream[:3])
    s.eval(split_cifar.test_stream[:3])
    memory = replay.storage_policy.buffer
    assert list(memory.targets) == list(range(30)) and rwalk.penalty() > 0
    assert any(
        not torch.equal(a[0], b[0]) for a, b in zip(memory.train(), memory.eval())
    )
    assert None not in metrics[0].matrix()[2]


def test_validation_comes_out_of_the_training_data(tmp_path):
    data = load_data("digits", tmp_path)
    held = held_out(data)
    assert not held[data.train_size :].any()
    assert held.sum() == pytest.approx(data.train_size / 10, abs=10)
    streams = runners(data, validation=True).streams
    train, test = (
        [tuple(x.flatten().tolist()) for e in streams[name] for x, *_ in e.dataset]
        for name in ("train", "test")
    )
    assert len(test) == held.sum() and len({*train, *test}) == data.train_size


def test_permuted_mnist_equals_avalanches_from_its_own_folder(tmp_path):
    write_mnist(tmp_path / "mnist")
    theirs = PermutedMNIST(
        3, seed=0, eval_transform=None, dataset_root=tmp_path / "mnist"
    )
    assert_same_streams(runners(load_data("permuted-mnist", tmp_path), tasks=3), theirs)
    flags = f"--data-root {tmp_path} --out {tmp_path} --tasks 2 --steps 2 --exemplars 1"
    assert main(f"run --dataset permuted-mnist {flags}".split()) == 0


def test_a_failed_download_says_where_the_files_go(tmp_path, monkeypatch, capsys):
    def offline(*args, **kwargs):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    assert main(["run", "--dataset", "mnist", "--data-root", str(tmp_path)]) == 1
    assert f"IDX files in {tmp_path}/MNIST/raw" in capsys.readouterr().err


def arrays(**changes):
    x, y = pixels(12, 6, 8, 3), np.arange(12) % 4
    found = {
        "x_train": x[:8],
        "y_train": y[:8],
        "x_test": x[8:],
        "y_test": y[8:],
        **changes,
    }
    return {key: value for key, value in found.items() if value is not None}


@pytest.mark.parametrize(
    "edit_x, edit_y",
    [
        (lambda x: x.transpose(0, 3, 1, 2), lambda y: y[:, None]),
        (lambda x: x.astype(">f8"), lambda y: 10.0 * y - 3),
        (np.asfortranarray, lambda y: np.array(["a", "b", "c", "d"])[y]),
        (lambda x: x, lambda y: (y * 5).astype(str)),
        (lambda x: x, lambda y: np.eye(4)[y]),
        (lambda x: x, lambda y: np.array([str(10**20 * n) for n in (2, 5, 10, 11)])[y]),
        (lambda x: x, lambda y: np.char.encode(np.array(["a", "b", "é", "ü"])[y])),
    ],
)
def test_forms_of_an_npz_give_the_same_data(tmp_path, edit_x, edit_y):
    edited = {
        k.capitalize(): (edit_x if k[0] == "x" else edit_y)(v)
        for k, v in arrays().items()
    }
    np.savez_compressed(tmp_path / "a.npz", **edited, extra=[None])
    data = load_data(str(tmp_path / "a.npz"), tmp_path)
    np.testing.assert_equal(data.x, pixels(12, 6, 8, 3).transpose(0, 3, 1, 2))
    np.testing.assert_equal(data.y, np.arange(12) % 4)


@pytest.mark.parametrize(
    "shape, model",
    [
        ((7,), "mlp"),
        ((5, 6), "cnn"),
        ((5, 6, 1), "mlp"),
        ((3, 8, 9), "resnet18"),
        ((32, 32, 3), "slim-resnet18"),
    ],
)
def test_own_data_trains(tmp_path, shape, model, capsys):
    np.savez(
        tmp_path / "a.npz",
        **arrays(x_train=pixels(8, *shape), x_test=pixels(4, *shape)),
    )
    flags = f"--model {model} --steps 1 --batch-size 4 --exemplars 1 --no-intransigence"
    assert (
        main(f"run --dataset {tmp_path}/a.npz {flags} --out {tmp_path}/out".split())
        == 0
    )
    assert f"a.npz, 2 tasks, {model}" in capsys.readouterr().out


def refusal(tmp_path, capsys, dataset, flags=""):
    assert main(f"run --dataset {dataset} --out {tmp_path}/out {flags}".split()) == 1
    assert not (tmp_path / "out").exists()
    (line,) = (t for t in capsys.readouterr().err.splitlines() if "warning" not in t)
    return line


@pytest.mark.parametrize(
    "changes, flags, message",
    [
        (dict(y_test=None), "", "lacks y_test"),
        (dict(y_train=np.arange(7)), "", "y_train has shape (7,), and x_train has 8"),
        (dict(y_train=np.ones((8, 4))), "", "4 columns that are not one-hot"),
        (dict(x_test=np.full((4, 6, 8, 3), np.nan)), "", "x_test has NaN"),
        (dict(y_test=[0, 1, 2, np.nan]), "", "y_test has NaN"),
        (dict(y_test=[0, 1, 2, 9]), "", "class 9 has no training samples"),
        (dict(y_test=[0, 1, 2, 2]), "", "class 3 has no test samples"),
        (dict(x_test=pixels(4, 9)), "", "those of x_test (9,)"),
        (dict(y_test=np.array([{}, 1, 2, 3])), "", "never unpickled"),
        ({}, "--tasks 5", "5 tasks are more than the 4 classes"),
        (
            dict(x_train=pixels(8, 9), x_test=pixels(4, 9)),
            "--model cnn",
            "needs images",
        ),
        ({}, "--device cuda:99", "cannot use --device cuda:99"),
        ({}, "--method icarl --head multi", "icarl needs a single head"),
    ],
)
def test_bad_input_gets_one_line_before_training(
    tmp_path, capsys, changes, flags, message
):
    np.savez(tmp_path / "a.npz", **arrays(**changes))
    assert message in refusal(tmp_path, capsys, tmp_path / "a.npz", flags)


def test_unreadable_and_oversized_files(tmp_path, capsys):
    path = tmp_path / "a.npz"
    assert "or an existing path" in refusal(tmp_path, capsys, path)
    path.write_text("x,y")
    assert "not a readable .npz" in refusal(tmp_path, capsys, path)
    with zipfile.ZipFile(path, "w") as archive:  # headers only: the data is never read
        for key in arrays():
            with archive.open(f"{key}.npy", "w") as file:
                header = dict(descr="|u1", fortran_order=False, shape=(2**20, 2**10))
                np.lib.format.write_array_header_1_0(file, header)
    assert "the limit is 1,073,741,824" in refusal(tmp_path, capsys, path)


def write_folders(root, save=lambda image, path: image.save(path.with_suffix(".png"))):
    for n, image in enumerate(pixels(8, 6, 8)):
        folder = root / ("train" if n < 4 else "test") / ("cat", "=dog|1")[n % 2]
        folder.mkdir(parents=True, exist_ok=True)
        save(Image.fromarray(image), folder / str(n))
    return root


def turned(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(path.with_suffix(".png"), exif=exif)


def cluttered(image, path):
    image.save(path.with_suffix(".BMP"))
    (path.parent.parent / ".ipynb_checkpoints").mkdir(exist_ok=True)
    for name in "._0.png", "Thumbs.db", "../.DS_Store", "../.ipynb_checkpoints/a.png":
        (path.parent / name).write_text("clutter")


@pytest.mark.parametrize(
    "save",
    [
        turned,
        cluttered,
        lambda image, path: image.convert("RGBA").save(path.with_suffix(".png")),
        lambda image, path: image.convert("P").save(path.with_suffix(".png")),
        lambda image, path: Image.fromarray(np.uint16(image) * 257).save(
            path.with_suffix(".png")
        ),
    ],
)
def test_image_folders_as_people_save_them(tmp_path, save):
    clean = load_data(str(write_folders(tmp_path / "clean")), tmp_path)
    np.testing.assert_equal(clean.x[:, 0], pixels(8, 6, 8)[[1, 3, 0, 2, 5, 7, 4, 6]])
    assert (
        load_data(str(write_folders(tmp_path / "real", save)), tmp_path).sha256
        == clean.sha256
    )


def test_image_sizes_and_damage(tmp_path, capsys):
    root = write_folders(
        tmp_path / "pets", lambda i, p: i.resize((160, 120)).save(f"{p}.jpg")
    )
    Image.new("RGB", (30, 90), "red").save(root / "train/cat/odd.png")
    assert load_data(str(root), tmp_path).x.shape == (9, 3, 48, 64)
    (root / "test/cat/broken.jpg").write_text("no image")
    assert "broken.jpg" in refusal(tmp_path, capsys, root)
    assert "has no folder train/" in refusal(tmp_path, capsys, root / "test")


def test_a_large_offset_is_not_rounded_away(tmp_path):
    x = np.random.RandomState(0).rand(12, 2)
    np.savez(
        tmp_path / "a.npz",
        **arrays(x_train=x[:8] + [1.7e9, 0], x_test=x[8:] + [1.7e9, 0]),
    )
    found = load_data(str(tmp_path / "a.npz"), tmp_path).x
    np.testing.assert_allclose(found, x - [x[:8, 0].min(), 0], atol=1e-6)


@pytest.mark.parametrize(
    "changes, flags, message",
    [
        (dict(x_test=pixels(4, 6, 8, 3) / 255), "", "on different scales"),
        (dict(x_val=pixels(4, 6, 8, 3)), "", "x_val not used"),
        ({}, "--tasks 4", "a task with one class"),
    ],
)
def test_doubtful_data_gets_a_warning(tmp_path, capsys, changes, flags, message):
    np.savez(tmp_path / "a.npz", **arrays(**changes))
    quick = f"--model mlp --steps 1 --no-intransigence --out {tmp_path} {flags}"
    assert main(f"run --dataset {tmp_path}/a.npz {quick}".split()) == 0
    assert message in capsys.readouterr().err


def test_a_csv_file_is_named_as_such(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("x,y")
    assert "CSV" in refusal(tmp_path, capsys, tmp_path / "a.csv")


def test_deep_and_transparent_images_keep_their_content(tmp_path):
    def twelve_bit(image, path):
        Image.fromarray(np.uint16(image) * 16).save(path.with_suffix(".tif"))

    def white_strokes(image, path):
        strokes = Image.new("RGBA", image.size, "white")
        strokes.putalpha(image)
        strokes.save(path.with_suffix(".png"))

    clean = load_data(str(write_folders(tmp_path / "clean")), tmp_path).x
    for save, scale in (twelve_bit, 257 / 16), (white_strokes, 1):
        found = load_data(
            str(write_folders(tmp_path / save.__name__, save)), tmp_path
        ).x
        np.testing.assert_allclose(found * scale, clean, rtol=1e-5)


def test_linked_folders_are_read_and_unreadable_files_are_named(tmp_path):
    root = write_folders(tmp_path / "pets")
    (root / "train/cat/more").symlink_to(root / "test/cat")
    (root / "train/cat/loop").symlink_to(root / "train")
    (root / "train/cat/photo.HEIC").touch()
    with pytest.warns(
        UserWarning, match=".heic files, .* left out: 1, such as .*photo"
    ):
        assert load_data(str(root), tmp_path).train_size == 6
