import csv
import json

import numpy as np
import pytest

from rwalk_avalanche import load_result, load_results, save_result
from rwalk_avalanche.results import report


def matrix(last):
    return [[0.9], [0.7, last]]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_draw", lambda *_: None)
    for name, rate, head, lasts in [
        ("A & b_", 0.1, "single", (0.5, 0.7)),
        ("=Other", 0.001, "single", (0.9,)),
        ("=Other", 0.001, "multi", (0.8,)),
    ]:
        for seed, last in enumerate(lasts):
            settings = {"lr": np.float64(rate), "width": 8}
            save_result(
                tmp_path,
                name,
                matrix(last),
                seed=seed,
                head=head,
                settings=settings,
                reference=[None, 1],
            )
    load_results(tmp_path).report(tmp_path / "report")
    return tmp_path


def test_markdown_has_units_and_the_settings_that_differ(folder):
    lines = (folder / "report/table.md").read_text("utf-8").splitlines()
    assert lines[2] == (
        "| Method | Rate | Seeds | A (%) | AIA (%) | F (points) | I (points) |"
    )
    assert lines[4].startswith("| =Other, multi-head |")
    assert (
        r"| A \& b\_, single-head | 0.1 | 2 | 65.0 ± 7.1 | 77.5 ± 3.5 | "
        "**20.0 ± 0.0** | 40.0 ± 14.1 |" in lines
    )
    assert "± is the standard deviation" in lines[-1]


def test_latex_has_a_group_for_each_protocol(folder):
    text = (folder / "report/table.tex").read_text("utf-8")
    assert (
        r"{}=Other & 0.001 & 1 & \textbf{80.0} & \textbf{85.0} & 20.0 & "
        r"\textbf{10.0} \\" in text
    )
    assert text.count(r"\midrule") == 2


def test_csv_text_stays_text(folder):
    rows = list(
        csv.DictReader((folder / "report/runs.csv").read_text("utf-8").splitlines())
    )
    assert {row["method"] for row in rows} == {"'=Other", "A & b_"}


def test_a_run_made_by_hand_is_checked_and_never_lost(tmp_path):
    path = save_result(tmp_path, "../Mine", np.array([[0.9, 0.1], [0.7, 0.8]]))
    assert path.parent == tmp_path and load_result(path)["accuracy"] == matrix(0.8)
    with pytest.raises(ValueError, match="overwrite=True"):
        save_result(tmp_path, "../Mine", matrix(0.5))
    with pytest.raises(ValueError, match="task 2 after task 2 is missing"):
        save_result(tmp_path, "Mine", matrix(None))
    with pytest.raises(ValueError, match="setting steps cannot be '5'"):
        save_result(tmp_path, "Mine", matrix(0.5), settings={"steps": "5"})


def test_an_edited_file_is_named_and_the_rest_are_read(folder):
    result = load_results(folder)[0]
    result["config"]["lr"] = "0.1"
    (folder / "edited.json").write_text(json.dumps(result))
    results = load_results(folder)
    assert len(results) == 4 and "edited.json is damaged" in results.failures[0]


def test_columns_are_those_asked_for_in_text_and_in_a_report(folder):
    results, columns = load_results(folder), ["backward_transfer", "width"]
    assert results.table(columns).splitlines()[1].split() == [
        *("Method", "BWT", "(points)", "Width")
    ]
    results.report(folder / "chosen", columns=columns)
    assert (
        r"Method & BWT (points) & Width \\" in (folder / "chosen/table.tex").read_text()
    )
    assert "| Method | BWT (points) | Width |" in (
        folder / "chosen/table.md"
    ).read_text("utf-8")


@pytest.mark.parametrize("columns", [["accuracy"], "seeds"])
def test_an_unknown_column_is_refused(folder, columns):
    with pytest.raises(ValueError, match="no column 'accuracy'|a list of names"):
        load_results(folder).table(columns)


def test_pandas_has_the_incremental_accuracy_and_the_backward_transfer(folder):
    row = load_results(folder).to_pandas().set_index("method").loc["A & b_"]
    assert row.average_incremental_accuracy == pytest.approx((0.9 + 0.65) / 2)
    assert row.backward_transfer == pytest.approx(-0.2)
