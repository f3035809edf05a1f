import csv
import json
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest
from markdown_it import MarkdownIt

import bench
from bench.outputs import RECEIPT
from bench.results.record import Metric
from made_up import record, saved

ODD = "<b>|=1+1"
SWEEP = {"protocol": "sweep", "sweep": bench.Sweep(across="share")}


def files(folder="leaderboard"):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def scores():
    return list(csv.DictReader(Path("leaderboard/scores.csv").read_text(encoding="utf-8").splitlines()))


def board_page(name="s_p_v1", folder="leaderboard"):
    return Path(folder, "boards", f"{name}.md").read_text(encoding="utf-8")


def swept(method, score, share):
    return record(method, score, setting={"share": share}, **SWEEP)


def test_rendering_twice_gives_the_same_bytes_and_check_sees_what_is_stale(cli):
    saved([record("x", 0.8), record("floor", 0.6)])
    assert cli("leaderboard", "--check").code == 1
    assert not Path("leaderboard").exists()
    cli("leaderboard")
    first = files()
    cli("leaderboard")
    assert files() == first
    assert cli("leaderboard", "--check").code == 0
    for path, content in first.items():
        path.unlink()
        done = cli("leaderboard", "--check")
        assert (done.code, str(path) in done.out) == (1, True)
        path.write_bytes(content if path.suffix in (".png", ".pdf") else content.replace(b"\n", b"\r\n"))
    assert cli("leaderboard", "--check").code == 0
    saved([record("x", 0.81)])
    assert len(bench.stale_pages()) == len(first) - 2  # all but the schema and the index


@pytest.mark.usefixtures("blank_plots")
def test_only_our_own_old_plots_and_pages_are_removed():
    [path] = saved([record("x", 0.8)])
    bench.write_leaderboard()
    shutil.copy("leaderboard/plots/ranking.pdf", "leaderboard/plots/mine.pdf")
    Path("leaderboard/boards/s_p_v1.md").write_text(board_page() + "Our notes\n", encoding="utf-8")
    path.unlink()
    saved([record("x", 0.8, suite="t", source=None)])
    bench.write_leaderboard()
    plots, pages = ({path.name for path in files(f"leaderboard/{folder}")} for folder in ("plots", "boards"))
    assert {name.partition(".")[0] for name in plots} == {"mine", "ranking", "t_p_v1_probe"}
    assert pages == {"s_p_v1.md", "t_p_v1.md", "t_p_v1.html"}


def test_versions_and_data_never_share_a_table():
    other = {"data": {"source": "a", "target": "other"}}
    bare = {"source": None, "provenance": {"data": {"target": "other"}}}
    saved([record("old", 0.8), record("new", 0.7, protocol_version=2), record("copy", 0.6, provenance=other)])
    saved([record("frozen", 0.5, **bare)])
    text = bench.write_leaderboard().read_text(encoding="utf-8")
    boards = {line["method"]: line["board"] for line in scores()}
    assert len(set(boards.values())) == 3
    assert boards["copy"] == boards["frozen"]
    assert ("| new |" in text, "| old |" in text) == (True, False)
    assert "superseded by v2\n" in board_page(boards["old"])


def test_a_name_stays_text_everywhere():
    formula, markup = "=cmd|x", "[a](b)*c*`d`\\input{e}$&%_#"
    saved([record(name, 0.8) for name in (ODD, formula, markup)])
    texts = [bench.write_leaderboard().read_text(encoding="utf-8"), board_page()]
    pages = [path.read_text(encoding="utf-8") for path in Path("leaderboard").rglob("*.html")]
    for html in (*map(MarkdownIt().enable("table").render, texts), *pages):
        assert ">&lt;b&gt;|=1+1</td>" in html
        assert ">[a](b)*c*`d`\\input{e}$&amp;%_#</td>" in html
        assert "<b>|" not in html
    assert {line["method"] for line in scores()} == {ODD, f"'{formula}", markup}
    latex = Path("leaderboard/tables.tex").read_text(encoding="utf-8")
    assert r"\textless{}b\textgreater{}\textbar{}=1+1 &" in latex
    assert r"{[}a{]}(b){*}c{*}`d`\textbackslash{}input\{e\}\$\&\%\_\# &" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_tables_compile():
    saved([record(ODD, 0.8), record("floor", 0.9), *(swept(f"[{n}", 0.7, 1) for n in range(45))])
    bench.write_leaderboard()
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,longtable,graphicx}"
        r"\begin{document}\input{leaderboard/tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", "paper"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


def test_a_row_gives_its_commands_and_the_csv_its_numbers():
    saved([record("x", 0.8), record("x", 0.7, seed=1), record("a", 0.6)])
    front, lines = (
        bench.write_leaderboard().read_text(encoding="utf-8").splitlines(),
        board_page().splitlines(),
    )
    for page in (front, lines):
        assert next(line for line in page if "| x |" in line).endswith("| 2, 3 |")
        assert "- a: a copy." in page
    assert "3. ` bench run --method x --seed 1 --precision x `" in lines
    first = scores()[0]
    assert [first[key] for key in ("method", "seeds", "optimistic")] == ["x", "2", "True"]
    numbers = [float(first[key]) for key in ("balanced_accuracy", "seed_std", "low", "high")]
    assert numbers == pytest.approx([0.75, 0.0707, 0.116, 1], abs=0.001)


def test_a_row_names_its_precision_once_and_the_csv_its_rates():
    search = {"method": "x", "factors": [0.25, 1], "scores": [0.7, 0.6], "chosen": 0.25}
    asked = {"command": "bench run --precision fp32 --seed 1", "precision": "fp32"}
    made = [{"command": "bench run", "precision": "bf16"}, asked]
    saved([record("x", 0.8, seed=n, provenance=own | {"search": search}) for n, own in enumerate(made)])
    bench.write_leaderboard()
    assert sorted((row["variant"], row["commands"], row["rate_factors"]) for row in scores()) == [
        ("precision=bf16", "bench run --precision bf16", "0.25"),
        ("precision=fp32", "bench run --precision fp32 --seed 1", "0.25"),
    ]


@pytest.mark.parametrize("name", ["README.md", "index.html", "scores.csv", "tables.tex"])
@pytest.mark.usefixtures("blank_plots")
def test_somebody_s_file_is_not_replaced(name):
    saved([record("x", 0.8)])
    Path(name).write_text("mine")
    for call in (bench.write_leaderboard, bench.add_to_leaderboard):
        with pytest.raises(bench.BenchError, match="--overwrite"):
            call("results", out=".")
    assert {path.name for path in Path().iterdir()} == {name, "results"}


@pytest.mark.parametrize("command", [["leaderboard"], ["leaderboard", "add", "results"]])
@pytest.mark.parametrize("name", ["README.md", "index.html", "scores.csv", "tables.tex"])
@pytest.mark.usefixtures("blank_plots")
def test_text_added_to_a_page_is_replaced_only_on_request(cli, command, name):
    saved([record("x", 0.8)])
    cli(*command)
    page = Path("leaderboard", name)
    page.write_bytes(page.read_bytes() + b"Our notes\n")
    before = files()
    saved([record("y", 0.7)])
    assert (cli(*command).code, files()) == (2, before)
    assert [cli(*command, "--overwrite").code, cli(*command).code, bench.stale_pages()] == [0, 0, []]


@pytest.mark.usefixtures("blank_plots")
def test_pages_without_a_receipt_are_replaced_and_a_copy_keeps_their_added_text():
    saved([record("x", 0.8)])
    page = bench.write_leaderboard()
    for receipt in Path("leaderboard").rglob(RECEIPT):  # version 0.1 wrote none
        receipt.unlink()
    page.write_bytes(mine := page.read_bytes() + b"Our notes\n")
    bench.write_leaderboard()
    assert [file.read_bytes() for file in Path("leaderboard").rglob("*.bak")] == [mine]
    assert bench.stale_pages() == []


@pytest.mark.usefixtures("blank_plots")
def test_pages_of_other_records_are_another_job_s(cli):
    saved([record("x", 0.8)])
    saved([record("y", 0.7)], "other")
    assert [cli("leaderboard", "--results", folder).code for folder in ("results", "other")] == [0, 2]
    assert {line["method"] for line in scores()} == {"x"}
    assert cli("leaderboard", "add", "other").code == 0


def edited(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[:200])


DAMAGE = {
    "cut short": (cut, "is not a result record"),
    "newer": (edited(schema=99), "Upgrade"),
    "no score": (edited(metrics={}), "metrics lacks balanced_accuracy"),
    "raised mean": (
        edited(metrics={"balanced_accuracy": {"mean": 1, "std": 0, "values": [0.7]}}),
        "the mean",
    ),
    "raised values": (edited(metrics={"balanced_accuracy": Metric.of([1, 1]).model_dump()}), "do not give"),
    "predictions cut short": (lambda path: cut(path.with_suffix(".npz")), "is damaged"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.usefixtures("blank_plots")
def test_a_bad_record_is_named_and_the_pages_stay(cli, damage):
    saved([record("x", 0.8, source=None)])
    cli("leaderboard", "add", "results")
    before, (spoil, message) = files(), DAMAGE[damage]
    _, path = saved([record("a", 0.9), record("y", 0.7)])
    spoil(path)
    refusals = [cli("leaderboard", "add", "results")]
    copies = [Path(shutil.copy(file, "leaderboard/records")) for file in path.parent.glob(f"{path.stem}.*")]
    refusals.append(cli("leaderboard"))
    for copy in copies:
        copy.unlink()
    for done in refusals:
        assert (done.code, path.stem in done.err, message in done.err) == (2, True, True)
    assert files() == before


@pytest.mark.usefixtures("blank_plots")
def test_add_leaves_out_synthetic_runs_and_changed_budgets(cli):
    longer = {"changes": {"epochs": 9}, "config": {"suite": {"epochs": 9, "repeats": 2}, "protocol": {}}}
    saved([record("fake", 0.9, synthetic=True), record("long", 0.9, provenance=longer)])
    assert cli("leaderboard", "add", "results").code == 2
    assert "changed by epochs=9" in bench.write_leaderboard(out="own").read_text(encoding="utf-8")
    saved([record("x", 0.8, variant={"k": 1})])
    done = cli("leaderboard", "add", "results")
    assert "1 records that are synthetic" in done.err
    assert "1 records that had their suite's budget changed" in done.err
    assert [one.method for one in bench.read_results("leaderboard")] == ["x"]
    saved([record("long", 0.9, provenance=longer)], "leaderboard/records")
    assert cli("leaderboard", "--check").code == 0
    assert [(line["method"], line["variant"]) for line in scores()] == [("x", "k=1")]


@pytest.mark.parametrize("theirs", [{"device": "another"}, {"code": "another"}])
@pytest.mark.usefixtures("blank_plots")
def test_add_keeps_the_board_s_floors_and_takes_their_new_seeds(theirs):
    saved([record("x", 0.8), record("floor", 0.6)])
    bench.add_to_leaderboard("results")
    floors = [record("floor", 0.61, provenance=theirs), record("floor", 0.62, seed=1)]
    saved([record("mine", 0.7, provenance=theirs), *floors], "later")
    bench.add_to_leaderboard("later")
    assert [(line["method"], float(line["score"])) for line in scores()] == [
        ("x", pytest.approx(0.8)),
        ("mine", pytest.approx(0.7)),
        ("floor", pytest.approx(0.61)),
    ]


@pytest.mark.usefixtures("blank_plots")
def test_new_seeds_of_other_code_do_not_split_a_floor():
    saved([record("x", 0.8), record("floor", 0.6)])
    bench.add_to_leaderboard("results")
    floors = [record("floor", 0.7, seed=seed, provenance={"code": "other"}) for seed in range(3)]
    saved([record("mine", 0.75), *floors], "later")
    bench.add_to_leaderboard("later")
    assert [line["method"] for line in scores()] == ["x", "mine", "floor"]


@pytest.mark.parametrize("runs", [["abc"], ["c", "ab"]])
def test_a_floor_of_other_code_that_brings_a_target_is_still_ranked(runs):
    def add(targets, code):
        floors = [record("floor", 0.8, target=one, provenance={"code": code}) for one in targets]
        saved([*(record("x", 0.7, target=one) for one in targets), *floors], targets + code)
        bench.add_to_leaderboard(targets + code)

    add("ab", "old")
    for targets in runs:
        add(targets, "new")
    assert "10.0 points below the best floor" in Path("leaderboard/README.md").read_text()


@pytest.mark.usefixtures("blank_plots")
def test_add_replaces_the_same_experiment_and_keeps_every_prediction(cli):
    saved([record("x", 0.8), swept("x", 0.5, 0.1), swept("x", 0.6, 0.5)])
    cli("leaderboard", "add", "results")
    new = [record("x", 0.7), swept("x", 0.65, 0.5), swept("x", 0.9, 1)]
    saved(new, "later")
    assert "of which 2 replace" in cli("leaderboard", "add", "later").err
    kept = bench.read_results("leaderboard/records")
    assert {(r.metrics["accuracy"].mean, bool(r.predictions)) for r in kept} == {
        (score, True) for score in (0.7, 0.5, 0.65, 0.9)
    }
    assert all(one.to_json() in [r.to_json() for r in kept] for one in new)
    assert all(line["low"] for line in scores())
    assert not bench.stale_pages()


@pytest.mark.parametrize("path", ["/home/me/x.pt", "~/x.pt", "C:\\Users\\me", "\\\\server\\x"])
def test_add_refuses_a_path(path):
    saved(
        [record("hf:lab/vit", 0.8, notes=["1 / 2 / 3, in um/px"]), record("x", 0.8, variant={"file": path})]
    )
    with pytest.raises(bench.BenchError, match=r"_x_.*holds the path"):
        bench.add_to_leaderboard("results")
    assert not Path("leaderboard").exists()


def test_add_needs_the_predictions_of_a_ranked_record():
    saved([record("x", 0.8)])[0].with_suffix(".npz").unlink()
    with pytest.raises(bench.BenchError, match="lacks its predictions"):
        bench.add_to_leaderboard("results")


@pytest.mark.usefixtures("blank_plots")
def test_the_schema_takes_records_and_no_others():
    good = record("x", 0.8)
    saved([good])
    bench.write_leaderboard()
    schema = json.loads(Path("leaderboard/record.schema.json").read_text())
    jsonschema.validate(good.to_json(), schema)
    for change in ({"target": None}, {"metrics": {"auc": {"mean": 2, "std": 0, "values": []}}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(good.to_json() | change, schema)


@pytest.mark.usefixtures("blank_plots")
def test_other_records_never_replace_the_published_pages(cli):
    saved([record("x", 0.9)])
    bench.add_to_leaderboard("results")
    saved([record("y", 0.9)], "other")
    done = cli("leaderboard", "--results", "other")
    assert (done.code, "Give another --out" in done.err) == (2, True)
    assert bench.stale_pages() == []


@pytest.mark.parametrize(("score", "copies"), [(0.8, 0), (0.7, 1)])
@pytest.mark.usefixtures("blank_plots")
def test_add_replaces_a_record_that_an_earlier_release_named_otherwise(score, copies):
    [path] = saved([record("x", 0.8)], "leaderboard/records")
    for file in (path, path.with_suffix(".npz")):
        file.rename(file.with_stem("s_p_x_a_a_0123456789"))
    saved([record("x", score)])
    bench.add_to_leaderboard("results")
    assert [file.suffix for file in path.parent.glob("s_*")] == [".zip"]
    assert [line["score"] for line in scores()] == [f"{score:.6f}"]
    assert len(list(path.parent.glob(".replaced/*/*.json"))) == copies
