import runpy
import sys
from pathlib import Path

import pytest

import bench
import toys
from bench.errors import Unavailable
from bench.registry import METHODS, Registry

pytestmark = pytest.mark.usefixtures("one_floor")


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def weights(file):
    return toys.record_of(toys.run(str(file)), "my-method").provenance.weights


def test_the_new_adapter_is_short_runs_and_keeps_the_contract(cli):
    assert "--method ./my_method.py" in cli("new", "method", "my-method").out
    assert len(Path("my_method.py").read_text().splitlines()) <= 50
    record = toys.record_of(toys.run("./my_method.py"), "my-method")
    assert (record.source, record.collapsed) == ("toy", False)
    bench.check_method("./my_method.py")


def test_the_new_adapter_checks_itself_when_run(capsys):
    runpy.run_path(str(bench.new_method("mine")), run_name="__main__")
    assert "mine keeps the contract" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"), [("mine", "exists"), ("mae", "already"), ("../x", "cannot be a name")]
)
def test_a_new_adapter_replaces_nothing(name, message, cli):
    Path("mine.py").write_text("precious")
    done = cli("new", "method", name)
    assert (done.code, message in done.err, Path("mine.py").read_text()) == (2, True, "precious")


def test_an_edited_adapter_is_replaced_only_on_request(cli):
    fresh = bench.new_method("mine").read_text()
    assert cli("new", "method", "mine").code == 0
    Path("mine.py").write_text(fresh + "# mine")
    assert [cli("new", "method", "mine", *flag).code for flag in ([], ["--overwrite"])] == [2, 0]
    assert Path("mine.py").read_text() == fresh


def test_an_edit_retrains_and_a_comment_does_not(capsys):
    file = bench.new_method("my-method")
    first = weights(file)
    file.write_text(file.read_text() + "\n# a remark\n")
    capsys.readouterr()
    assert weights(file) == first
    assert "Pretraining" not in capsys.readouterr().err
    file.write_text(file.read_text().replace("smallest=0.2", "smallest=0.3"))
    assert weights(file) != first


def test_an_edit_after_loading_does_not_lend_its_key_to_the_old_code():
    file = bench.new_method("my-method")
    loaded = METHODS.get(str(file))
    file.write_text(file.read_text().replace("smallest=0.2", "smallest=0.3"))
    assert toys.record_of(toys.run(loaded), "my-method").provenance.weights != weights(file)


def test_an_edit_of_a_file_that_it_imports_retrains():
    file = bench.new_method("my-method")
    file.write_text("import beside\n" + file.read_text().replace("smallest=0.2", "smallest=beside.AREA"))
    found = set()
    for area in ("0.2", "0.55"):
        Path("beside.py").write_text(f"AREA = {area}")
        found.add(weights(file))
    assert len(found) == 2


@pytest.fixture(autouse=True)
def no_helper_of_an_earlier_test():
    sys.modules.pop("sizes", None)


def with_helper(name, area):
    Path(name).mkdir()
    file = bench.new_method(name).rename(f"{name}/{name}.py")
    file.write_text("import sizes\n" + file.read_text().replace("smallest=0.2", "smallest=sizes.AREA"))
    Path(name, "sizes.py").write_text(f"AREA = {area}")
    return str(file)


def test_loading_a_file_again_does_not_change_the_key_of_the_earlier_class():
    file = with_helper("one", 0.2)
    earlier = METHODS.get(file)
    Path("one/sizes.py").write_text("AREA = 0.9")
    later = METHODS.get(file)
    assert len({toys.record_of(toys.run(m), "one").provenance.weights for m in (earlier, later)}) == 2


def test_one_folder_s_helper_does_not_serve_another():
    METHODS.get(with_helper("one", 0.2))
    with pytest.raises(bench.BenchError, match=r"one.sizes\.py in place of .*two.sizes\.py"):
        METHODS.get(with_helper("two", 0.9))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Config(bench.TwoViewRecipe)", "Config", "has no base"),
        ("temperature: float = 0.2", "temperature: float", "temperature of mine has no default"),
        ('register("mine")', "register", "needs a name"),
    ],
)
def test_a_faulty_class_is_named_even_if_a_key_of_its_own_is_set(old, new, message):
    file = bench.new_method("mine")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(bench.RunFailed, match=message) as stop:
        toys.run([file, toys.Linear], settings={"method.temperature": 0.3})
    assert toys.record_of(stop.value.results, "linear")


def test_a_file_s_bare_name_gets_a_hint():
    bench.new_method("my-method")
    with pytest.raises(bench.BenchError, match=r"write my_method\.py"):
        toys.run("my-method")


def test_files_in_a_list_count_by_their_content():
    class Config(bench.Settings):
        files: tuple[Path, ...] = ()

    dumps = []
    for content in ("a", "bb"):
        Path("table").write_text(content)
        dumps.append(Config(files=["table"]).model_dump_json())
    assert dumps[0] != dumps[1]
    assert "/" not in dumps[0]


def test_one_checkpoint_does_not_stand_for_two_methods():
    with pytest.raises(bench.BenchError, match="would stand for moco-v1, moco-v2"):
        toys.run("moco-v1,moco-v2", settings={"method.checkpoint": __file__})


@pytest.mark.slow
def test_a_file_that_fails_to_import_is_reported_and_the_others_run(cli):
    Path("broken.py").write_text("\nimport no_such_package")
    options = (
        "--protocol",
        "transfer",
        "--suite",
        toys.SUITE,
        "--source",
        "synthetic-node",
        "--target",
        "synthetic-node",
    )
    done = cli("run", "--method", "./broken.py,mae", *options, "--set", "epochs=1")
    assert done.code == 2
    assert "broken.py failed to import at line 2: ModuleNotFoundError" in done.err
    assert "mae" in {record.method for record in bench.read_results("results")}


def test_entry_points_load_and_a_broken_one_is_left_out(monkeypatch, tmp_path, capsys):
    bench.new_method("packaged")
    Path("faulty.py").write_text("raise SystemExit('no licence')")
    Path("lab-1.dist-info").mkdir()
    Path("lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    Path("lab-1.dist-info/entry_points.txt").write_text(
        "[bench.methods]\nfaulty = faulty\nown = packaged:PackagedMethod"
    )
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("method")
    assert registry.installed.keys() == {*METHODS.installed, "packaged"} == set(registry.names)
    registry.require_known("packaged")
    registry.require_known("faulty")
    assert "faulty failed to load: SystemExit: no licence" in capsys.readouterr().err
    with pytest.raises(bench.BenchError, match="no licence"):
        registry.get("faulty")


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(bench.BenchError, match="named 'mae' already"):
        toys.run(toys.spy("mae")[0])


def test_what_is_out_of_reach_is_skipped_under_all_and_fails_by_name(monkeypatch):
    def downloads(config):
        raise Unavailable("no network")

    remote = toys.spy("remote", downloads=staticmethod(downloads))[0]
    toys.install(monkeypatch, METHODS, toys.Linear, remote, alone=True)
    monkeypatch.setattr(METHODS, "broken", dict.fromkeys(["dino", "dinov2"], "named by the suite"))
    results = toys.run("all")
    assert ([record.method for record in results], results.skipped) == (["linear"], {"remote": "no network"})
    with pytest.raises(bench.RunFailed, match="no network"):
        toys.run("all,remote")


def test_changed_downloads_train_anew(tmp_path):
    method, seen = toys.spy(downloads=staticmethod(lambda config: [tmp_path / "weights"]))
    for content in ("a", "a", "bb"):
        (tmp_path / "weights").write_text(content)
        toys.run(method)
    assert len(seen) == 2 * 6
