import numpy as np
import pytest
from scipy.stats import ttest_rel

from rwalk_avalanche import load_results, plot_measures, save_result
from rwalk_avalanche.results import tables
from rwalk_avalanche.results.rows import sections

ROWS = {
    "Best": [0.84, 0.76, 0.81],
    "Close": [0.83, 0.78, 0.79],
    "Always behind": [0.82, 0.741, 0.789],  # within the spread of the seeds
    "Far": [0.5, 0.45, 0.52],
    "Lone": [0.7],
}


def stored(folder, rows):
    for name, values in rows.items():
        for seed, value in enumerate(values):
            save_result(folder, name, [[value]], seed=seed)
    return load_results(folder)


def test_gaps_are_paired_by_seed_and_corrected_for_the_rows(tmp_path):
    results = stored(tmp_path, ROWS)
    p = results.to_pandas().set_index("name").p
    raw = {name: ttest_rel(ROWS[name], ROWS["Best"]).pvalue for name in list(ROWS)[1:4]}
    pairs = 6  # of the four rows that have a test
    assert p["Always behind"] == pytest.approx(pairs * raw["Always behind"])
    assert p["Far"] == pytest.approx(max((pairs - 1) * raw["Far"], p["Always behind"]))
    assert p["Close"] == 1 and p[["Best", "Lone"]].isna().all()


@pytest.mark.parametrize(
    "write, bold, level",
    [(tables.as_markdown, "**", "†"), (tables.as_latex, "textbf", "dagger")],
)
def test_the_best_is_bold_and_those_level_with_it_are_marked(
    write, bold, level, tmp_path
):
    lines = write(sections(stored(tmp_path, ROWS))).splitlines()
    rows = {name: line for name in ROWS for line in lines if name in line}
    assert [name for name, line in rows.items() if bold in line] == ["Best"]
    assert [name for name, line in rows.items() if level in line] == ["Close"]


def test_among_equal_methods_few_tables_call_one_worse(tmp_path):
    results = stored(tmp_path, {f"Method {n}": [0.8] * 8 for n in range(10)})
    generator, false_alarms = np.random.default_rng(1), 0
    for _ in range(60):
        for result in results:
            result["accuracy"] = [[generator.normal(0.8, 0.01)]]
        false_alarms += (results.to_pandas().p < 0.05).any()
    assert false_alarms <= 4


def test_each_line_has_a_marker_of_its_own():
    figure = plot_measures({f"Method {n}": [[0.9], [0.5, 0.9]] for n in range(12)})
    assert len({line.get_marker() for line in figure.axes[0].lines}) == 12
