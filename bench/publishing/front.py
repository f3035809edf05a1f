"""The front page: which method to use, by how much it leads, and how sure that is."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import combinations
from math import isnan
from statistics import fmean

from scipy.stats import kendalltau

from bench.errors import counted
from bench.evaluation.estimate import Estimate
from bench.grouping import grouped
from bench.publishing.chapters import Chapter
from bench.publishing.pictures import Picture
from bench.results.legend import ONE_SEED, Term, terms_in
from bench.results.plots import about_bars, kind_of, summary_cost_plot, summary_plot
from bench.results.pooling import records_of, row_name, short_name
from bench.results.ranking import RankedRow, Ranking, Rankings, difference
from bench.results.record import Record, is_tuning
from bench.results.tables import (
    METRIC_NAMES,
    Row,
    Table,
    custom_layout,
    gap_interval,
    optimism_mark,
    outside_apart,
    points,
    rank_and_name,
    seed_mark,
    verdicts,
)

STANDINGS = {1: "is measurably above", 0: "cannot be told from", -1: "is measurably below"}


@dataclass(frozen=True)
class Front:
    chapter: Chapter
    ranking: Ranking
    unranked: Sequence[str]
    """The rows from the ranking's sources that lack one of its cells."""

    @cached_property
    def contenders(self) -> list[RankedRow]:
        """Best first: the self-supervised methods or, on a board without any, all but the floors."""
        rows = sorted(
            (r for r in self.ranking.rows if r.effects and not r.is_floor), key=_score, reverse=True
        )
        return [row for row in rows if kind_of(row) == "self-supervised"] or rows

    @cached_property
    def names(self) -> dict[RankedRow, str]:
        """In the ranking's order, which the plot keeps."""
        rows = self.ranking.rows
        by_method = grouped(rows, lambda row: row.results[0].first.method)
        return {row: _short_name(row, by_method[row.results[0].first.method]) for row in rows}

    @property
    def sentences(self) -> list[str]:
        if not self.contenders:
            return []
        return [self._who(), *filter(None, [self._by_how_much(), self._how_sure()])]

    @property
    def about(self) -> str:
        """What was measured."""
        records = records_of(self.ranking.results)
        first, trained = records[0], [record for record in records if record.source]
        parts = [f"Suite {first.suite}"]
        if trained:
            sources = _listed(sorted({str(record.source) for record in trained}))
            precisions = self._precisions(trained)
            epochs = counted(first.provenance.config["suite"]["epochs"], "epoch")
            parts.append(f"pretrained on {sources} for {epochs} in {precisions}")
        parts.append(f"tested on {_listed(self._targets)} ({first.setting.get('evaluation')})")
        lacking = f" Not ranked, for lack of a target: {_listed(self.unranked)}." if self.unranked else ""
        return f"{', '.join(parts)}.{lacking}"

    @cached_property
    def table(self) -> Table:
        ranking, mark = self.ranking, optimism_mark(self.ranking.results)

        def columns(row: RankedRow) -> Iterator[tuple[str, str]]:
            yield from zip(("Rank", "Method"), rank_and_name(row, ranking), strict=True)
            yield "Score", points(row.score)
            yield from verdicts(row, ranking, mark)
            yield "Seeds", str(min(len(result.records) for result in row.results))

        rows = [Row([text for _, text in columns(row)], records_of(row.results)) for row in ranking.rows]
        return Table("Ranking", [heading for heading, _ in columns(ranking.rows[0])], outside_apart(rows))

    @property
    def legend(self) -> list[Term]:
        score = f"{self._metric} in percent on test tiles, as a mean over the targets and seeds."
        return [Term("Score", "", score), *terms_in([self.table])]

    @cached_property
    def agreement(self) -> str:
        """How far the rankings from single seeds agree."""
        if (tau := seed_agreement(self.ranking.rows)) is None:
            return ""
        rows, own = _seeded(self.ranking.rows), _seeded(self.contenders)
        text = (
            f"Rankings from single seeds agree with a Kendall's tau of {tau:.2f}, as a mean over the pairs "
            f"of seeds, on the {len(rows)} rows that have seeds with different scores"
        )
        if len(own) < len(rows) and (among := seed_agreement(own)) is not None:
            return f"{text}. On the {len(own)} {self._kind}s among them it is {among:.2f}."
        return f"{text}."

    @cached_property
    def pictures(self) -> list[Picture]:
        """The ranking and then, if anything was pretrained, its cost."""
        board, caption = self.chapter.board, about_bars([self.ranking])
        found = [Picture("ranking", caption, board, partial(summary_plot, self.names, self.ranking))]
        if any(result.first.cost.flops for result in self.ranking.results):
            caption = "Score against the operations of one pretraining, without the learning-rate search."
            found.append(
                Picture("cost", caption, board, partial(summary_cost_plot, self.names, self.ranking))
            )
        return found

    @property
    def _metric(self) -> str:
        return METRIC_NAMES[self.ranking.results[0].first.main_metric]

    @property
    def _kind(self) -> str:
        return "self-supervised method" if kind_of(self.contenders[0]) == "self-supervised" else "encoder"

    @property
    def _targets(self) -> list[str]:
        return sorted({result.first.target for result in self.ranking.results})

    def _precisions(self, trained: Sequence[Record]) -> str:
        """The commonest, and then the methods that had another."""
        groups = grouped(trained, lambda record: record.provenance.precision)
        usual, *others = sorted(groups, key=lambda name: (-len(groups[name]), name))
        apart = [f"{_listed(sorted({r.method for r in groups[name]}))} in {name}" for name in others]
        return f"{usual} ({'; '.join(apart)})" if apart else usual

    def _who(self) -> str:
        leader, count = self.contenders[0], len(self.contenders)
        methods = {row.results[0].first.method for row in self.contenders}
        rivals = (
            f"{self._kind}s" if len(methods) == count else f"variants of {counted(len(methods), self._kind)}"
        )
        place = f"leads the {count} {rivals}" if count > 1 else f"is the only {self._kind}"
        place += " with every target" if self.unranked else " on this board"
        metric = self._metric if self._metric.isupper() else self._metric.lower()
        targets = f"over {len(self._targets)} targets" if len(self._targets) > 1 else f"on {self._targets[0]}"
        return f"{self.names[leader]} {place}, with {points(leader.score)}% {metric} {targets}."

    def _by_how_much(self) -> str:
        leader, others = self.contenders[0], dict.fromkeys(self.contenders[1:2], "")
        if floor := self.ranking.floor_of(leader):
            others[floor] = "its start " if leader.results[0].first.init else "the best floor "
        outside = (row for row in self.ranking.rows if row.is_outside and row not in self.contenders)
        if finished := next(outside, None):
            others[finished] = "the finished encoder "
        parts: list[str] = []
        for row, role in others.items():
            if gap := difference(leader, row):
                unit = "" if parts else " points"
                side = "below" if gap.score < 0 else "above"
                parts.append(f"{points(abs(gap.score))}{unit} {side} {role}{self.names[row]} {_ci(gap)}")
        return f"It is {_listed(parts)}." if parts else ""

    def _how_sure(self) -> str:
        leader, *rivals = self.contenders
        floors = [row for row in self.ranking.rows if row.is_floor or row is self.ranking.floor_of(leader)]
        gaps = {row: gap for row in (*rivals, *floors) if (gap := difference(leader, row))}
        called = {row: self.names[row] + seed_mark([gap]) for row, gap in gaps.items()}
        parts = []
        for sign, words in STANDINGS.items():
            rows = [row for row, gap in gaps.items() if gap.sign == sign]
            names = [called[row] for row in rows]
            among, apart = [row for row in floors if row in rows], [row for row in floors if row not in rows]
            if len(among) > 1 and apart in ([], [self.ranking.floor]):
                every = "every floor but the best" if apart else "every floor"
                every += seed_mark(gaps[row] for row in among)
                names = [*(called[row] for row in rows if row not in floors), every]
            if names:
                parts.append(f"{words} {_listed(names)}")
        if not parts:
            return ""
        text = f"It {', and '.join(parts)}"
        if any(gap.optimistic for gap in gaps.values()):
            text += ", but too few slides are known for the intervals to be as wide as they should"
        if leader.estimate and not leader.estimate.seeded:
            text += f". It has one seed, so its verdicts ({ONE_SEED}) leave out the luck of training"
        elif seed_mark(gaps.values()):
            text += (
                f". Rows marked {ONE_SEED} have one seed, so those verdicts leave out the luck of training"
            )
        return f"{text}."


def _short_name(row: RankedRow, of_its_method: Sequence[RankedRow]) -> str:
    """Its method, with the settings that tell it from that method's other rows."""
    first = row.results[0].first
    if first.init:
        return row.name
    if len(of_its_method) == 1:
        return first.method
    variants = [other.results[0].first.variant for other in of_its_method]
    return row.name.replace(row_name(first), short_name(first, variants))


def front_of(chapters: Sequence[Chapter]) -> Front | None:
    """Of the current board that compares the most pretrained methods, by its first evaluation."""

    def weight(chapter: Chapter) -> tuple[bool, int, int]:
        trained = {record.method for record in chapter.board if record.source and not record.init}
        return not chapter.is_superseded, len(trained), len({record.method for record in chapter.board})

    tested = (one for one in chapters if not is_tuning(one.board[0]))
    ranked = [one for one in tested if one.board[0].is_ranked and not custom_layout(one.board)]
    if not ranked:
        return None
    chapter = max(ranked, key=weight)
    rankings = Rankings(chapter.board)
    cell, ranking = next(iter(rankings.cells.items()))
    for overall in rankings.overall:
        if overall.setting == cell.setting and overall.source is None and overall.ranking.rows:
            ranking = overall.ranking
    sources = {None, *(result.first.source for result in ranking.results)}
    alike = (one for at, one in rankings.cells.items() if at.setting == cell.setting)
    everyone = {row.name for one in alike for row in one.rows if row.results[0].first.source in sources}
    return Front(chapter, ranking, sorted(everyone - {row.name for row in ranking.rows}))


def seed_agreement(rows: Sequence[RankedRow]) -> float | None:
    """Kendall's tau between the rankings that single seeds give, as a mean over the pairs of seeds."""
    by_seed = [row.by_seed for row in _seeded(rows)]
    taus = []
    for a, b in combinations(sorted({seed for scores in by_seed for seed in scores}), 2):
        pairs = [(scores[a], scores[b]) for scores in by_seed if a in scores and b in scores]
        if len(pairs) > 2 and not isnan(tau := float(kendalltau(*zip(*pairs, strict=True)).statistic)):
            taus.append(tau)
    return fmean(taus) if taus else None


def _seeded(rows: Sequence[RankedRow]) -> list[RankedRow]:
    """A row that every seed scores alike would agree with itself for nothing."""
    return [row for row in rows if len(set(row.by_seed.values())) > 1]


def _score(row: RankedRow) -> float:
    return row.score or 0


def _ci(gap: Estimate) -> str:
    """Of the gap's size, as the sentence gives it."""
    interval = gap_interval(*replace(gap, score=abs(gap.score)).bounds(-1)).replace("+", "")
    return f"(95% CI {interval}){seed_mark([gap])}"


def _listed(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)
