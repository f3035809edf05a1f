import hashlib
import io
import re
import shutil
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

import bench
import toys
from bench.tiles.folders import images_in


def png(seed):
    toys.picture(seed, side=160).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


MEMBERS = {f"tiles/{number}.png": png(number) for number in range(4)}


def packed(name, members):
    buffer = io.BytesIO()
    if name.endswith(".zip"):
        with zipfile.ZipFile(buffer, "w") as archive:
            for member, content in members.items():
                archive.writestr(zipfile.ZipInfo(member), content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
            for member, content in members.items():
                entry = tarfile.TarInfo(member)
                if isinstance(content, str):
                    entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def published(server, name="set.zip", members=MEMBERS):
    content = server.files[name] = packed(name, members)
    checksum = f"sha256:{hashlib.sha256(content).hexdigest()}"
    download = bench.Download(name=name, url=server.url + name, checksum=checksum, size=len(content))
    archive = bench.Archive(folder="set", files=(download,), unpacked=len(content))

    @bench.register("public")
    class Public(bench.Dataset):
        info = toys.INFO.model_copy(update={"synthetic": False, "archive": archive})

        def samples(self, root):
            return [bench.Sample(path.name, path) for path in images_in(root)]

    return Public


def left():
    files = (path for path in Path().rglob("*") if path.is_file() and not path.name.startswith("."))
    return {path.as_posix().removeprefix("data/set/"): path.read_bytes() for path in files}


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_a_fetch_unpacks_and_adds_and_is_not_repeated(server, name):
    dataset = published(server, name)
    for _ in range(2):
        bench.fetch_dataset(dataset, "data")
        assert (left(), server.asked) == (MEMBERS, [(name, None)])
    assert bench.describe_dataset(dataset).tiles == 4
    Path("data/set/tiles/0.png").unlink()
    bench.fetch_dataset(dataset, "data", keep=True)
    assert left() == MEMBERS | server.files


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_connection_resumes(server, ranges):
    server.cuts, server.ranges = [2**16, 2**17], ranges
    bench.fetch_dataset(published(server), "data")
    last = 3 * 2**16 if ranges else 2**17
    assert [wanted for _, wanted in server.asked] == [None, f"bytes={2**16}-", f"bytes={last}-"]
    assert left() == MEMBERS


def test_a_later_call_resumes_what_this_one_gave_up(server):
    dataset, server.cuts = published(server), [2**16, 0, 0]
    with pytest.raises(bench.BenchError, match=r"Cannot download .*resumes"):
        bench.fetch_dataset(dataset, "data")
    assert left().keys() == {"set.zip.part"}
    bench.fetch_dataset(dataset, "data")
    assert (server.asked[-1][1], left()) == (f"bytes={2**16}-", MEMBERS)


def test_what_the_user_put_there_stays(server):
    dataset = published(server)
    own = {"set.zip": server.files["set.zip"], "tiles/notes.txt": b"mine"}
    Path("data/set/tiles").mkdir(parents=True)
    for name, content in own.items():
        Path("data/set", name).write_bytes(content)
    bench.fetch_dataset(dataset, "data")
    assert (left(), server.asked) == (MEMBERS | own, [])


def test_an_archive_replaces_no_file_with_other_content(server):
    dataset, mine = published(server), Path("data/set", next(iter(MEMBERS)))
    mine.parent.mkdir(parents=True)
    mine.write_bytes(b"mine")
    with pytest.raises(bench.BenchError):
        bench.fetch_dataset(dataset, "data")
    assert mine.read_bytes() == b"mine"
    mine.write_bytes(next(iter(MEMBERS.values())))
    bench.fetch_dataset(dataset, "data")
    assert left() == MEMBERS


def test_a_whole_part_needs_only_its_checksum(server):
    dataset = published(server)
    Path("data/set").mkdir(parents=True)
    Path("data/set/set.zip.part").write_bytes(server.files["set.zip"])
    bench.fetch_dataset(dataset, "data")
    assert left() == MEMBERS


def test_a_wrong_checksum_shows_both_and_leaves_nothing(server):
    dataset = published(server)
    expected, server.files["set.zip"] = dataset.info.archive.files[0].checksum, b"a login page"
    with pytest.raises(
        bench.BenchError, match=f"{expected} and has sha256:{hashlib.sha256(b'a login page').hexdigest()}"
    ):
        bench.fetch_dataset(dataset, "data")
    assert not left()


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
@pytest.mark.parametrize(
    "member", ["../../out.png", "tiles/../../../out.png", "..\\..\\out.png", "{}/out.png"]
)
def test_a_member_that_leaves_its_folder_stops_the_whole_archive(server, name, member):
    dataset = published(server, name, MEMBERS | {member.format(Path.cwd()): b"x"})
    with pytest.raises(bench.BenchError, match="would leave its folder"):
        bench.fetch_dataset(dataset, "data")
    assert left().keys() == {name}


def test_a_link_is_refused(server):
    dataset = published(server, "set.tar.gz", {"up": "../..", "up/out.png": b"x"})
    with pytest.raises(bench.BenchError, match="up, a link"):
        bench.fetch_dataset(dataset, "data")
    assert left().keys() == {"set.tar.gz"}


def test_the_command_shows_size_and_licence_and_checks_space_before_it_asks_the_host(
    cli, server, monkeypatch
):
    command = ("data", "fetch", "kather2016", "--mirror", server.url)
    shown = cli(*command, "--dry-run")
    assert shown.code == 0
    assert "258.1 MB to download" in shown.out
    assert "CC BY 4.0" in shown.out
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**8))
        assert "which has 100.0 MB free" in cli(*command).err
    assert not server.asked
    done = cli(*command)
    assert (done.code, done.out, len(server.asked)) == (2, shown.out, 1)
    assert "(404)" in done.err


def test_it_names_itself_and_waits_as_long_as_a_busy_host_asks(server, monkeypatch):
    monkeypatch.setattr("bench.downloads.fetch.time.sleep", (pauses := []).append)
    server.refusals = [(429, {"Retry-After": "90"}), (429, {})]
    bench.fetch_dataset(published(server), "data")
    assert (pauses, left()) == ([90, 60], MEMBERS)
    assert server.agents == {f"gcmae-bench/{metadata.version('gcmae-bench')}"}


@pytest.mark.parametrize(
    ("refusal", "cause"), [((403, {}), "refuses this program"), ((429, {"Retry-After": "3600"}), "3,600 s")]
)
def test_a_refusal_is_explained_and_a_file_fetched_by_hand_is_taken(server, refusal, cause):
    server.refusals, dataset = [refusal], published(server)
    with pytest.raises(bench.BenchError, match=cause) as error:
        bench.fetch_dataset(dataset, "data")
    Path(re.search("save it as (.*), and run", str(error.value))[1]).write_bytes(server.files["set.zip"])
    bench.fetch_dataset(dataset, "data")
    assert (len(server.asked), bench.describe_dataset(dataset).tiles) == (1, 4)
