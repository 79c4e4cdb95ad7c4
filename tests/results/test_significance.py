import pytest
from scipy.stats import ttest_rel

from rwalk_avalanche import load_results, plot_measures, save_result
from rwalk_avalanche.results import summary, tables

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
    assert p["Always behind"] == pytest.approx(3 * raw["Always behind"])
    assert p["Far"] == pytest.approx(max(2 * raw["Far"], p["Always behind"]))
    assert (
        p["Close"] == pytest.approx(raw["Close"]) and p[["Best", "Lone"]].isna().all()
    )
    found = summary.sections(results)
    for text, bold in (tables.as_markdown(found), "**"), (
        tables.as_latex(found),
        "textbf",
    ):
        marked = [line for line in text.splitlines() if bold in line]
        assert len(marked) == 2 and "Best" in marked[0] and "Close" in marked[1]


def test_with_one_seed_nothing_is_bold(tmp_path):
    found = summary.sections(stored(tmp_path, {"One": [0.9], "Other": [0.1]}))
    assert "**" not in tables.as_markdown(found) and "textbf" not in tables.as_latex(
        found
    )


def test_rows_that_are_equal_both_lead(tmp_path):
    found = summary.sections(stored(tmp_path, {"One": [0.9, 0.8], "Same": [0.9, 0.8]}))
    assert tables.as_markdown(found).count("**85.0") == 2


def test_one_budget_has_one_column(tmp_path):
    save_result(tmp_path, "Ours", [[0.9]], settings={"exemplars": 10, "steps": 5})
    save_result(tmp_path, "Stock", [[0.8]], settings={"memory": 100, "epochs": 2})
    lines = tables.as_markdown(summary.sections(load_results(tmp_path))).splitlines()
    assert lines[2].startswith("| Method | Training a task | Stored samples | Seeds")
    assert (
        "| 5 steps | 10 a class |" in lines[4]
        and "| 2 epochs | 100 in all |" in lines[5]
    )


def test_each_line_has_a_marker_of_its_own():
    figure = plot_measures({f"Method {n}": [[0.9], [0.5, 0.9]] for n in range(12)})
    assert len({line.get_marker() for line in figure.axes[0].lines}) == 12
