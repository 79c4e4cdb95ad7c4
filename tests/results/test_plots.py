import io
import json

import numpy as np
import pytest

from rwalk_avalanche import plot_matrix, plot_measures, plot_plane, plot_tasks

MATRIX = [[0.9], [0.7, 0.8], [0.5, 0.9, 0.6]]
NAN = np.nan


def curves(axes):
    return [np.asarray(line.get_ydata(), float) for line in axes.lines]


def write(path, accuracy, **config):
    result = dict(
        format_version=1, name="$x_{", accuracy=accuracy, reference=[None, 1.0]
    )
    path.write_text(json.dumps({**result, "config": {"tasks": 2, **config}}))
    return path


def test_matrix_and_tasks_show_the_entries():
    expected = np.array([[0.9, NAN, NAN], [0.7, 0.8, NAN], [0.5, 0.9, 0.6]])
    image = plot_matrix(MATRIX).axes[0].images[0]
    np.testing.assert_equal(image.get_array().filled(NAN), expected)
    np.testing.assert_equal(curves(plot_tasks(MATRIX).axes[0]), list(expected.T))


def test_measures_leave_gaps_where_values_are_missing():
    panels = plot_measures(MATRIX, reference=[None, 0.9, 0.9]).axes
    expected = [[[0.9, 0.75, 2 / 3]], [[NAN, 0.2, 0.15]], [[NAN, 0.1, 0.3]]]
    np.testing.assert_allclose([curves(axes) for axes in panels], expected)
    assert len(plot_measures(np.eye(3)).axes) == 2


def test_files_are_averaged_over_seeds_only_and_names_stay_text(tmp_path):
    files = [
        write(tmp_path / "a", [[1], [0.8, 0.9]], seed=0, lr=1),
        write(tmp_path / "b", [[1], [0.6, 0.7]], seed=1, lr=1),
        write(tmp_path / "c", [[0.5], [0.6, 1]], seed=0, lr=2),
    ]
    figure = plot_plane(files)
    points = [line.get_xydata()[0] for line in figure.axes[0].lines[:2]]
    np.testing.assert_allclose(points, [[0.3, 0.2], [-0.1, 0]])
    corners = {
        t.get_text(): np.round(t.get_position()).tolist() for t in figure.axes[0].texts
    }
    assert corners == {
        "PBT, PFT": [0, 0],
        "PBT, NFT": [0, 1],
        "NBT, PFT": [1, 0],
        "NBT, NFT": [1, 1],
    }
    assert [t.get_text() for t in figure.legends[0].texts] == ["$x_{", "$x_{ (2)"]
    for drawn in figure, plot_matrix(files[0]), plot_measures({"$a_{$": files[:2]}):
        drawn.savefig(io.BytesIO())  # would raise on bad mathtext


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="mine on the plane: .* reference"):
        plot_plane({"mine": MATRIX})
    with pytest.raises(ValueError, match="got 90"):
        plot_tasks([[90]])


def test_a_list_of_matrices_is_seeds_with_error_bars():
    seeds = [[[1.0], [0.8, 0.9]], np.array([[1.0, NAN], [0.6, 0.7]])]
    np.testing.assert_allclose(
        plot_matrix(seeds).axes[0].images[0].get_array()[1], [0.7, 0.8]
    )
    axes = plot_measures(seeds).axes[0]
    np.testing.assert_allclose(curves(axes), [[1, 0.75]])
    (_, low), (_, high) = axes.collections[0].get_segments()[1]
    assert (high - low) / 2 == pytest.approx(np.std([0.85, 0.65], ddof=1))


def plane_of_equal_runs(*names):
    return plot_plane(dict.fromkeys(names, MATRIX), [None, None, 0.9])


def test_a_method_keeps_its_colour_and_its_variants_get_shades_of_it():
    lines = plane_of_equal_runs("Mine", "RWalk", "RWalk-S").axes[0].lines[:3]
    mine, plain, variant = (line.get_color() for line in lines)
    assert mine != plain == plane_of_equal_runs("RWalk").axes[0].lines[0].get_color()
    assert np.argsort(variant).tolist() == np.argsort(plain).tolist()


def test_equal_points_stay_visible():
    lines = plane_of_equal_runs("A", "B", "C").axes[0].lines[:3]
    assert len({line.get_markersize() for line in lines}) == 3
    assert [line.get_markerfacecolor() for line in lines[1:]] == ["none", "none"]


def test_a_legend_leaves_out_what_all_names_share():
    (legend,) = plane_of_equal_runs("Mine, one head", "RWalk, one head").legends
    assert [text.get_text() for text in legend.texts] == ["Mine", "RWalk"]


def test_a_large_legend_fits_beside_the_axes():
    figure = plot_measures({f"_{n} {'long name ' * 8}": MATRIX for n in range(25)})
    figure.draw_without_rendering()
    box = figure.legends[0].get_window_extent()
    assert len(figure.legends[0].texts) == 25
    assert all(figure.bbox.contains(*corner) for corner in box.corners())
    assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
