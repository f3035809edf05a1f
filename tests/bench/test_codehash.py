import sys
from pathlib import Path

import pytest

import bench
from bench.codehash import code_digest, own_files
from bench.registry import METHODS


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("stains", None)


def loaded(site, text="AREA = 0.2", version="1.0", **metadata):
    """A method that imports the library `stains` from the folder `site`."""
    info = Path(site, f"stains-{version}.dist-info")
    info.mkdir(parents=True)
    Path(site, "stains").mkdir()
    Path(site, "stains/__init__.py").write_text(text)
    files = {"METADATA": f"Name: stains\nVersion: {version}\n"}
    files["RECORD"] = f"stains/__init__.py,sha256={text.encode().hex()},10\n"
    for name, content in (files | metadata).items():
        (info / name).write_text(content)
    sys.modules.pop("stains", None)
    sys.path.insert(0, str(Path(site).absolute()))
    if not Path("mine.py").exists():
        file = bench.new_method("mine")
        file.write_text("import stains\n" + file.read_text())
    return METHODS.get("./mine.py")


def test_a_library_that_pip_put_in_any_folder_counts_by_its_version():
    first = loaded("a")
    assert "stains" not in own_files(first)
    assert code_digest(first) == code_digest(loaded("b", "AREA = 0.3"))
    assert code_digest(first) != code_digest(loaded("c", version="1.1"))


@pytest.mark.parametrize(
    "metadata",
    [{"RECORD": "__editable__.stains.pth,,\n"}, {"direct_url.json": '{"url": "file:///x", "dir_info": {}}'}],
    ids=["editable", "from a folder"],
)
def test_a_library_of_one_s_own_changes_without_a_new_version(metadata):
    assert code_digest(loaded("a", **metadata)) != code_digest(loaded("b", "AREA = 0.3", **metadata))
