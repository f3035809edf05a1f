"""The committed leaderboard, and what the README quotes from it."""

import json
import re
from pathlib import Path

import jsonschema
import pytest

import bench

ROOT = Path(__file__).parents[1]
BOARD = ROOT / "leaderboard"


def test_it_is_small():
    assert sum(file.stat().st_size for file in BOARD.rglob("*")) < 20e6
    assert (BOARD / "index.html").stat().st_size < 50e3


@pytest.mark.slow
def test_every_record_is_real_fits_the_schema_and_gives_its_command():
    schema = jsonschema.Draft202012Validator(json.loads((BOARD / "record.schema.json").read_bytes()))
    records = bench.read_results(BOARD / "records")
    assert records
    for record in records:
        schema.validate(record.to_json())
        assert not record.synthetic
        assert record.interval
        assert record.provenance.command.startswith("bench run ")
        assert not record.provenance.commit.endswith("-dirty")


def test_the_readme_s_answer_is_the_leaderboard_s():
    answer = (BOARD / "README.md").read_text("utf-8").split("\n\n")[2]
    quoted = re.search(r"<!-- answer -->\n(.*)<!-- /answer", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert quoted[1].split() == answer.split()


def test_the_manual_s_index_has_every_page():
    listed = re.findall(r"\]\((.*?)\)", (ROOT / "docs/README.md").read_text("utf-8"))
    assert sorted([*listed, "README.md"]) == sorted(page.name for page in ROOT.glob("docs/*.md"))


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors(target), (page.name, file, anchor)
