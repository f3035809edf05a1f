"""The leaderboard's tables for a paper."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from bench.errors import BenchError, unknown
from bench.publishing.chapters import MARK, Chapter, chapters_of, is_long
from bench.results.comparing import named
from bench.results.files import read_results
from bench.results.legend import full_key
from bench.results.tables import METRIC_NAMES, Row, Table, about_spread
from bench.storage import Place

NEEDS = r"It needs \usepackage{booktabs,longtable,graphicx}."
SCORE = re.compile(r"\d+\.\d+")
SPELLED = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*"}  # after \\, they would be its arguments
    | {
        character: f"\\{name}{{}}"
        for character, name in {
            "\\": "textbackslash",
            "^": "textasciicircum",
            "~": "textasciitilde",
            "<": "textless",
            ">": "textgreater",
            "|": "textbar",
            "°": "textdegree",
            "§": "S",
            "†": "dag",
            "‡": "ddag",
        }.items()
    }
    | {"±": r"$\pm$", "→": r"$\to$", "↓": r"$\downarrow$", "¹": "$^1$"}
)


def latex_table(
    results: Place = "results",
    table: str = "",
    *,
    rows: Sequence[str] = (),
    columns: Sequence[str] = (),
    label: str | None = None,
) -> str:
    """The first table of the records that has each word of `table` in its title or its board's.

    A table that lacks one of `rows` is passed over.
    `rows` are methods or rows' names, and `columns` headings. Ranks and ties stay those of the whole table.
    """
    if label and not re.fullmatch(r"[\w:.-]+", label, re.ASCII):
        raise BenchError(f"'{label}' cannot be a label. Use letters, digits and : . - _")
    titles, refusals, words = [], [], set(_words(table))
    for chapter in chapters_of(read_results(results)):
        for one in chapter.page.tables:
            titles.append(f"{chapter.page.title}. {one.title}")
            if not words <= set(_words(titles[-1])):
                continue
            try:
                chosen = _with_rows(one, rows)
            except BenchError as error:
                refusals.append(f"No table has all these rows. In '{titles[-1]}': {error}")
                continue
            lines = _table(_with_columns(chosen, columns), chapter, label or _label(chapter, one))
            return "\n".join([f"% {NEEDS}", *lines])
    if refusals:
        raise BenchError(refusals[0])
    if not titles:
        raise BenchError(f"{results} holds no records. Make some with `bench run`.")
    raise BenchError("\n  ".join([f"No table has all the words '{table}' in its title. There are:", *titles]))


def all_tables(chapters: Sequence[Chapter]) -> str:
    lines = [f"% {MARK}", rf"% Copy a table, or \input the file. {NEEDS}"]
    for chapter in chapters:
        lines += ["", rf"\section*{{{escape(chapter.page.title)}}}"]
        for table in chapter.page.tables:
            lines += ["", *_table(table, chapter, _label(chapter, table))]
        notes = (rf"\item {escape(note)}" for note in chapter.page.notes)
        lines += ["", r"\begin{itemize}", *notes, r"\end{itemize}", r"\clearpage"]
    return "\n".join([*lines, ""])


def escape(text: str) -> str:
    return " ".join(text.split()).translate(SPELLED)


def _words(text: str) -> list[str]:
    return re.findall(r"\w[\w-]*", text.lower())


def _with_rows(table: Table, names: Sequence[str]) -> Table:
    """A row's name may have commas within its brackets."""
    records = [record for row in table.rows for record in row.records]
    names = [name for text in names for name in re.split(r",(?![^(]*\))", text) if name.strip()]
    wanted = {id(record) for name in names for record in named(name, records)}
    if not wanted:
        return table
    sections = ([row for row in rows if id(row.records[0]) in wanted] for rows in table.sections)
    return replace(table, sections=list(filter(None, sections)))


def _with_columns(table: Table, names: Sequence[str]) -> Table:
    """The columns that name the rows stay. A heading need not be typed with its brackets or marks."""

    def bare(heading: str) -> str:
        return " ".join(_words(heading.partition("(")[0]))

    kept, headings = list(range(table.text_columns)), list(map(bare, table.header))
    for text in names:
        for name in [text] if bare(text) in headings else filter(str.strip, text.split(",")):
            if bare(name) not in headings:
                raise unknown("column", name.strip(), headings)
            kept += (place for place, heading in enumerate(headings) if heading == bare(name))
    return table.with_columns(list(dict.fromkeys(kept))) if names else table


def _label(chapter: Chapter, table: Table) -> str:
    return f"tab:{chapter.name}_{1 + chapter.page.tables.index(table)}"


def _caption(table: Table, chapter: Chapter) -> str:
    """It stands alone, since a table is copied without its board's notes."""
    metric = METRIC_NAMES[table.rows[0].records[0].main_metric]
    parts = [chapter.page.title, table.title, f"{metric} in percent", about_spread([table]), table.note]
    if set(table.scores) & set(table.header):
        parts.append("The best of the rows shown is in bold, in each block")
    parts += full_key([table])
    return " ".join(f"{part.removesuffix('.')}." for part in parts if part)


def _block(table: Table, rows: Sequence[Row]) -> Iterator[str]:
    def score(text: str) -> float:
        return float(found[0]) if (found := SCORE.match(text)) else -1

    best = [max(score(row.cells[place]) for row in rows) for place in range(len(table.header))]
    yield r"\midrule"
    for row in rows:
        cells = []
        for heading, text, highest in zip(table.header, row.cells, best, strict=True):
            is_best = len(rows) > 1 and heading in table.scores and 0 <= score(text) == highest
            cells.append(rf"\textbf{{{escape(text)}}}" if is_best else escape(text))
        yield _row(cells)


def _table(table: Table, chapter: Chapter, label: str) -> Iterator[str]:
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    caption = rf"\caption{{{escape(_caption(table, chapter))}}}\label{{{label}}}"
    head = [r"\toprule", _row(map(escape, table.header))]
    body = [line for rows in table.sections for line in _block(table, rows)]
    if is_long(table):
        yield rf"{{\tiny\setlength{{\tabcolsep}}{{2pt}}\begin{{longtable}}{{{columns}}}"
        yield from (rf"{caption} \\", *head, r"\endfirsthead", *head, r"\midrule\endhead", *body)
        yield from (r"\bottomrule", r"\end{longtable}}")
        return
    yield from (r"\begin{table}[htbp]\centering", caption)
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield from (rf"\begin{{tabular}}{{{columns}}}", *head, *body)
    yield from (r"\bottomrule", r"\end{tabular}}", r"\end{table}")


def _row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"
