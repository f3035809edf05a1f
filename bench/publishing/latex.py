"""The leaderboard's tables for a paper."""

from collections.abc import Iterable, Iterator, Sequence

from bench.publishing.chapters import MARK, Chapter, is_long
from bench.results.tables import Table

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


def latex(chapters: Sequence[Chapter]) -> str:
    lines = [
        f"% {MARK}",
        r"% Copy a table, or \input the file. It needs \usepackage{booktabs,longtable,graphicx}.",
    ]
    for chapter in chapters:
        lines += ["", rf"\section*{{{escape(chapter.page.title)}}}"]
        for table in chapter.page.tables:
            lines += ["", *_table(table, f"{chapter.page.title}. {table.title}. {table.note}")]
        notes = (rf"\item {escape(note)}" for note in chapter.page.notes)
        lines += ["", r"\begin{itemize}", *notes, r"\end{itemize}", r"\clearpage"]
    return "\n".join([*lines, ""])


def escape(text: str) -> str:
    return " ".join(text.split()).translate(SPELLED)


def _table(table: Table, title: str) -> Iterator[str]:
    columns = "l" * table.text_columns + "r" * (len(table.header) - table.text_columns)
    caption, head = rf"\caption{{{escape(title)}}}", [r"\toprule", _row(table.header)]
    body = [line for rows in table.sections for line in (r"\midrule", *(_row(row.cells) for row in rows))]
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
    return " & ".join(map(escape, cells)) + r" \\"
