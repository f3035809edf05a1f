"""A verdict on each claim of the paper, from the records. claims.toml says what decides it."""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path

from pydantic import BaseModel

from bench.errors import counted
from bench.evaluation.estimate import ALPHA, Effects, Estimate
from bench.grouping import grouped
from bench.interfaces.protocol import Value
from bench.publishing.chapters import Chapter
from bench.results.boards import assignments, sources
from bench.results.legend import OPTIMISTIC
from bench.results.pooling import Pooled, on_shared_seeds, pool_seeds, records_of, row_name
from bench.results.record import Record, is_tuning, kept_the_probe, strength_of_design
from bench.results.tables import collapse_mark, gap_text

Side = Mapping[str, Value]
"""A method, and the values that its records have in their setting."""
Key = tuple[str | None, ...]
"""A source, a target and a design, which make a cell. The rest of a setting may follow."""
NOT_RUN = "Not run"
VERDICTS = {1: "Holds", 0: "Undecided", -1: "Fails"}
LEANINGS = {1: "Leans for", 0: "Undecided", -1: "Leans against"}
LEAD = (
    "The claims of the GCMAE paper, tested at this leaderboard's scale. A claim holds or fails if the 95% "
    "interval of its number lies on one side of zero. It only leans if it rests on one seed (¹), on an "
    "optimistic interval (°), on a collapsed encoder or on fine-tunings that mostly kept the probe, or if "
    "rivals that could overturn it are missing. One of many equal rivals may win by chance, so to fail "
    "against n of them, a loss needs a p-value below 0.05/n. "
    "A number without one target shows what a verdict rests on; it is picked afterwards, and is no test. "
    "The claim about 16 bits has no interval: it is a check against fixed tolerances. "
    "A verdict on small networks need not hold for the paper's ViT-B/16."
)


class Claim(BaseModel, extra="forbid"):
    text: str
    protocol: str
    evaluation: str = "probe"
    ours: Side
    theirs: list[Side] = []
    baseline: Side = {}
    best_of: str | None = None
    """A setting. Every other value of it on the board is a rival too."""

    def rivals(self, board: Iterable[Record]) -> list[Side]:
        sides = list(self.theirs)
        for record in board:
            if self.best_of in record.setting:
                side = {**self.ours, self.best_of: record.setting[self.best_of]}
                if side not in (self.ours, *sides) and self.reads(side, record):
                    sides.append(side)
        return sides

    def reads(self, side: Side, record: Record) -> bool:
        """Only a method that the suite pretrained from scratch speaks for it."""
        facts = {"method": record.method, "protocol": record.protocol, **record.setting}
        wanted = {"protocol": self.protocol, "evaluation": self.evaluation, **side}
        return wanted.items() <= facts.items() and bool(record.source) and not record.outside_data

    def rests_on(self, side: Side, record: Record) -> bool:
        """It is of that side, or of the baseline that the side is set against."""
        return self.reads(side, record) or self.reads({**side, **self.baseline}, record)


@dataclass(frozen=True)
class Finding:
    claim: str
    verdict: str = NOT_RUN
    number: str = "-"
    measure: str = "-"
    """What the number is."""
    chapter: Chapter | None = None
    rivals: int = 0
    """That it was set against."""


@cache
def claims() -> list[Claim]:
    saved = tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))
    return [Claim.model_validate(claim) for claim in saved["claims"]]


def is_evidence(record: Record) -> bool:
    """Whether the interval of some claim needs its predictions."""
    for claim in (claim for claim in claims() if claim.theirs):
        for side in (claim.ours, *claim.rivals([record])):
            if claim.rests_on(side, record):
                return True
    return False


def findings_of(chapters: Sequence[Chapter]) -> list[Finding]:
    """Each from the current board with the longest pretraining and most rivals. Empty if none has any."""

    def weight(finding: Finding) -> tuple[int, int, int]:
        assert finding.chapter
        board = finding.chapter.board
        return board[0].provenance.config["suite"]["epochs"], finding.rivals, len(board)

    current = [one for one in chapters if not (one.is_superseded or is_tuning(one.board[0]))]
    found = []
    for claim in claims():
        judge = _compared if claim.theirs else _checked
        each = (judge(claim, chapter) for chapter in current if chapter.board[0].protocol == claim.protocol)
        found.append(max(filter(None, each), key=weight, default=Finding(claim.text)))
    return found if any(finding.chapter for finding in found) else []


def _checked(claim: Claim, chapter: Chapter) -> Finding | None:
    checked = [one for one in chapter.board if claim.reads(claim.ours, one)]
    if not (checks := [one.rounding for one in checked if one.rounding]):
        return None
    changes = [abs(check.score_change) for check in checks if check.score_change is not None]
    number = f"{100 * max(changes):.2f}" if len(changes) == len(checks) else "n/a"
    verdict = VERDICTS[1 if all(check.passed for check in checks) else -1]
    names = " and ".join(sorted(set(map(row_name, checked))))
    measure = f"The largest change in the score of {names}, in {counted(len(checks), 'check')}"
    return Finding(claim.text, verdict, number, measure, chapter)


@dataclass(frozen=True)
class Gap:
    """Ours less one of theirs."""

    ours: str
    rival: str
    effects: Mapping[Key, Effects]
    measure: str
    is_doubtful: bool
    """An encoder collapsed, most of its fine-tunings are probes, or another row fits as well."""

    @cached_property
    def estimate(self) -> Estimate:
        return Effects.mean(list(self.effects.values())).estimate()

    @property
    def sources(self) -> set[str | None]:
        return {key[0] for key in self.effects}

    @property
    def targets(self) -> set[str | None]:
        return {key[1] for key in self.effects}

    @property
    def is_firm(self) -> bool:
        return self.estimate.seeded and not (self.estimate.optimistic or self.is_doubtful)

    @property
    def number(self) -> str:
        return gap_text(self.estimate) + (OPTIMISTIC if self.estimate.optimistic else "")

    def without(self, target: str | None) -> "Gap":
        return replace(self, effects={key: one for key, one in self.effects.items() if key[1] != target})


def _compared(claim: Claim, chapter: Chapter) -> Finding | None:
    results, rivals = pool_seeds(chapter.board), claim.rivals(chapter.board)
    if not (gaps := _gaps(claim, rivals, results)):
        return None
    verdict, gap = _verdict(gaps, len(rivals))
    measure = gap.measure
    if len(gaps) < len(rivals):
        measure += f". {_missing(gaps, len(rivals))}"
    elif len(gaps) > 1:
        measure += f". It has {len(gaps)} rivals"
    if gap.estimate.sign > 0 and gap.is_firm and (weak := [one.rival for one in gaps if not one.is_firm]):
        measure += f". Its lead over {' and '.join(weak)} is not firm"
    measure += _pivotal_target(gaps, len(rivals))
    for source in (source for source in sources(chapter.board) if source not in gap.sources):
        own = [one for one in results if one.first.source == source]
        if its_gaps := _gaps(claim, rivals, own):
            measure += f". Pretrained on {source}, {_elsewhere(its_gaps, len(rivals), gap)}"
    return Finding(claim.text, verdict, gap.number, measure, chapter, len(gaps))


def _verdict(gaps: Sequence[Gap], rivals: int) -> tuple[str, Gap]:
    """With the gap that decides it."""
    # It has to beat them all, so a sure loss decides, then any loss, then a tie, and then its least lead.
    firm_losses = [one for one in gaps if one.is_firm and one.estimate.sign < 0]
    sure_losses = [one for one in firm_losses if one.estimate.p < ALPHA / len(gaps)]
    gap = min(sure_losses or firm_losses or gaps, key=lambda one: (one.estimate.sign, one.estimate.score))
    sign = gap.estimate.sign
    is_settled = bool(sure_losses) if sign < 0 else sum(one.is_firm for one in gaps) == rivals
    return (VERDICTS if is_settled else LEANINGS)[sign], gap


def _pivotal_target(gaps: Sequence[Gap], rivals: int) -> str:
    """Of the targets without which the verdict would be another, the one that moves its number most."""
    (verdict, gap), others = _verdict(gaps, rivals), {}
    for target in sorted(gap.targets, key=str):
        if gap.targets != {target}:
            rest = [one.without(target) for one in gaps if one.targets != {target}]
            others[target] = _verdict(rest, rivals)
    if not (pivotal := [target for target, (other, _) in others.items() if other != verdict]):
        return ""
    target = max(pivotal, key=lambda target: abs(others[target][1].estimate.score - gap.estimate.score))
    return f". Without {target} {_would_be(*others[target], gap)}"


def _elsewhere(gaps: Sequence[Gap], rivals: int, deciding: Gap) -> str:
    """The verdict from another source, and what else differs there."""
    verdict, gap = _verdict(gaps, rivals)
    text = _would_be(verdict, gap, deciding)
    if gap.targets != deciding.targets:
        text += f", on {' and '.join(sorted(map(str, gap.targets)))}"
    if len(gaps) < rivals:
        text += f", where {_missing(gaps, rivals)}"
    return text


def _missing(gaps: Sequence[Gap], rivals: int) -> str:
    return f"{rivals - len(gaps)} of its {rivals} rivals did not run"


def _would_be(verdict: str, gap: Gap, deciding: Gap) -> str:
    text = f'it would be "{verdict}", at {gap.number}'
    if gap.ours != deciding.ours:
        text += f" for {gap.ours}"
    if gap.rival != deciding.rival:
        text += f" against {gap.rival}"
    return text


def _gaps(claim: Claim, rivals: Sequence[Side], results: Sequence[Pooled]) -> list[Gap]:
    return [gap for theirs in rivals if (gap := _gap(claim, theirs, results))]


def _gap(claim: Claim, theirs: Side, results: Sequence[Pooled]) -> Gap | None:
    """Where several rows fit a side equally, such as two versions of its code, the worst for the claim."""
    ours = _fitting_rows(claim, claim.ours, results)
    if theirs["method"] == claim.ours["method"]:
        pairs = [(row, row) for row in ours]
    else:
        pairs = list(product(ours, _fitting_rows(claim, theirs, results)))
    gaps = [gap for pair in pairs if (gap := _gap_of(claim, theirs, pair))]
    worst = min(gaps, key=lambda gap: gap.estimate.score, default=None)
    if worst is None or len(pairs) == 1:
        return worst
    measure = f"{worst.measure}. Other rows of these methods fit as well, and these favour the claim least"
    return replace(worst, measure=measure, is_doubtful=True)


def _gap_of(claim: Claim, theirs: Side, pair: Sequence[Sequence[Pooled]]) -> Gap | None:
    """`None` if a cell lacks its predictions, since the other cells alone could tell another story."""
    sides, is_one_method = (claim.ours, theirs), theirs["method"] == claim.ours["method"]
    rows = []
    for side, row in zip(sides, pair, strict=True):
        rows.append([one for one in row if claim.rests_on(side, one.first)])
    rows = _paired(rows)
    shared = set(map(_cell, rows[0])) & set(map(_cell, rows[1]))
    if any(one.effects is None for row in rows for one in row if _cell(one) in shared):
        return None
    ours, others = (_effects(claim, side, row) for side, row in zip(sides, rows, strict=True))
    gaps = {key: ours[key] - others[key] for key in ours if key in others}
    if not (cells := _deciding_cells(gaps, rows[0])):
        return None
    gaps = {key: gap for key, gap in gaps.items() if key[:-1] in cells}
    rows = [[one for one in row if _cell(one) in cells] for row in rows]
    name, rival = (
        row[0].name + collapse_mark(row) + (f" at {assignments(_setting(side))}" if is_one_method else "")
        for side, row in zip(sides, rows, strict=True)
    )
    origins, targets = (sorted({str(key[place]) for key in gaps}) for place in (0, 1))
    what = (
        f"loss of {rival} less that of {name}" if claim.baseline else f"score of {name} less that of {rival}"
    )
    measure = f"The {what}, from {' and '.join(origins)}, over {counted(len(targets), 'target')}"
    runs = records_of([*rows[0], *rows[1]])
    if kept := sum(map(kept_the_probe, runs)):
        measure += f". {kept} of the {len(runs)} fine-tunings kept the probe"
    is_doubtful = any(map(collapse_mark, rows)) or 2 * kept > len(runs)
    return Gap(name, rival, gaps, measure, is_doubtful)


def _paired(rows: Sequence[Sequence[Pooled]]) -> list[list[Pooled]]:
    """Where one method is set against itself in a cell, it keeps the seeds that all those settings have."""
    cut: dict[Pooled, Pooled] = {}
    for own in grouped((one for row in rows for one in row), lambda one: (one.name, _cell(one))).values():
        cut |= zip(own, on_shared_seeds(own), strict=False)
    return [[cut[one] for one in row if one in cut] for row in rows]


def _deciding_cells(gaps: Mapping[Key, Effects], row: Sequence[Pooled]) -> set[Key]:
    """One design for each source and target. Sources that have several seeds throughout decide alone."""
    shared, by_route = {key[:-1] for key in gaps}, {}
    for one in sorted(row, key=lambda one: strength_of_design(one.first)):
        if _cell(one) in shared:
            by_route[one.first.source, one.first.target] = _cell(one)
    cells = set(by_route.values())
    unseeded = {key[0] for key, gap in gaps.items() if key[:-1] in cells and not gap.seeded}
    return {cell for cell in cells if cell[0] not in unseeded} or cells


def _fitting_rows(claim: Claim, side: Side, results: Sequence[Pooled]) -> list[list[Pooled]]:
    """Of the method's rows, those nearest to its defaults, and then the fullest."""
    wanted = (one for one in results if claim.reads({"method": side["method"]}, one.first))
    rows = grouped(wanted, lambda one: one.name).values()
    fitting = [row for row in rows if any(claim.reads(side, one.first) for one in row)]
    by_fit = grouped(fitting, lambda row: (len(row[0].first.variant), -len(records_of(row))))
    return by_fit[min(by_fit)] if by_fit else []


def _effects(claim: Claim, side: Side, row: Sequence[Pooled]) -> dict[Key, Effects]:
    """By cell and by the rest of the setting, such as the kind of noise."""
    starts = {_cell(one): one.effects for one in row if claim.reads({**side, **claim.baseline}, one.first)}
    found = {}
    for one in (one for one in row if claim.reads(side, one.first)):
        key = *_cell(one), assignments({k: v for k, v in one.first.setting.items() if k not in side})
        if one.effects and not claim.baseline:
            found[key] = one.effects
        elif one.effects and (start := starts.get(_cell(one))):
            found[key] = one.effects - start
    return found


def _cell(result: Pooled) -> Key:
    return result.first.source, result.first.target, result.first.design


def _setting(side: Side) -> Side:
    return {key: value for key, value in side.items() if key != "method"}
