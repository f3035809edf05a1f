import re
import shutil
import subprocess
from pathlib import Path

import pytest

import bench
from made_up import record, saved

SCORES = {"x": (0.8, 0.6), "y": (0.7, 0.9), "z": (0.95, 0.5), "floor": (0.5, 0.5)}


@pytest.fixture(autouse=True)
def records():
    for name, scores in SCORES.items():
        variant = {"a": 1, "b": 2} if name == "x" else {}
        saved(
            [record(name, score, target=on, variant=variant) for on, score in zip("ab", scores, strict=True)]
        )


def cells(table):
    return [line.removesuffix(r" \\").split(" & ") for line in table.splitlines() if " & " in line]


def test_the_chosen_rows_and_columns_with_the_best_of_them_in_bold(cli):
    done = cli("leaderboard", "latex", "--row", "x (a=1, b=2),Y", "--column", "B,mean", "--label", "tab:main")
    assert cells(done.out) == [
        ["Rank", "Method", "b", "Mean"],
        ["1", "y", r"\textbf{90.0}", r"\textbf{80.0}"],
        ["3", "x (a=1, b=2)", "60.0", "70.0"],
    ]
    assert r"\label{tab:main}" in done.out


def test_only_scores_are_bold_and_a_spread_is_explained():
    table = bench.latex_table("results", "b cross-disease")
    assert re.findall(r"\\textbf\{(.*?)\}", table) == [r"90.0$\pm$0.0"] * 2
    assert r"$\pm$ is the standard deviation over" in table
    assert r"$\pm$" not in bench.latex_table("results", "overall")


@pytest.mark.parametrize("wrong", ["--table", "--row", "--column", "--label"])
def test_what_is_not_there_is_refused(cli, wrong):
    assert cli("leaderboard", "latex", wrong, "no}such").code == 2


def test_plots_come_as_vectors_without_a_caption():
    bench.write_leaderboard()
    plots = Path("leaderboard/plots")
    for picture in plots.glob("*.png"):
        svg = picture.with_suffix(".svg").read_text("utf-8")
        assert ("Balanced accuracy (%)" in svg, "Bars:" in svg, "Suite s" in svg) == (True, False, False)
        assert picture.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    assert len(list(plots.glob("*.pdf"))) == 3


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_table_and_a_plot_compile():
    bench.write_leaderboard()
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,longtable,graphicx}\begin{document}"
        + f"\n{bench.latex_table()}\n"
        + r"\includegraphics{leaderboard/plots/ranking.pdf}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


def test_a_table_that_lacks_a_row_is_passed_over():
    saved([record("x", 0.7, suite="t"), record("late", 0.6, suite="t")])
    assert [row[1] for row in cells(bench.latex_table(rows=["x,late"]))] == ["Method", "x", "late"]
    with pytest.raises(bench.BenchError, match="No table has all these rows"):
        bench.latex_table(rows=["y,late"])
