"""What a run has to match to join a published board. The package carries it, without the records."""

from importlib.resources import files
from typing import Any, Self

from pydantic import BaseModel

from bench.results.boards import Board
from bench.results.ranking import Rankings
from bench.results.record import changes_of, precision_of

INDEX = "boards.json"


class PublishedBoard(BaseModel):
    name: str
    suite: str
    protocol: str
    protocol_version: int
    changes: dict[str, Any]
    """What `--set` changed of its protocol."""
    rivals: list[str]
    """Its methods, without the floors and the continued pretrainings, which a name alone does not run."""
    evaluations: list[str]
    seeds: list[int]
    precisions: list[str]
    """Of the rows that were trained."""
    fingerprints: dict[str, dict[str, list[str]]]
    """By role and dataset. A target has one for each test design."""
    sources_apart: list[str]
    """Those that too few rows have for the board's mean."""

    @classmethod
    def of(cls, name: str, board: Board) -> Self:
        fingerprints: dict[str, dict[str, list[str]]] = {"source": {}, "target": {}}
        for (role, dataset), value in sorted({item for record in board for item in record.data.items()}):
            fingerprints[role].setdefault(str(dataset), []).append(value)
        means = Rankings(board).overall if board[0].is_ranked else []
        return cls(
            name=name,
            suite=board[0].suite,
            protocol=board[0].protocol,
            protocol_version=board[0].protocol_version,
            changes=changes_of(board[0]),
            rivals=sorted({record.method for record in board if not (record.floor or record.init)}),
            evaluations=sorted({str(record.setting.get("evaluation")) for record in board}),
            seeds=sorted({record.provenance.seed for record in board}),
            precisions=sorted(set(filter(None, map(precision_of, board)))),
            fingerprints=fingerprints,
            sources_apart=[one.source for one in means if one.source and one.setting == means[0].setting],
        )


class Index(BaseModel):
    boards: list[PublishedBoard]


def published_boards() -> list[PublishedBoard]:
    return Index.model_validate_json((files("bench.leaderboard") / INDEX).read_bytes()).boards
