"""Reading a suite file."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bench import limits
from bench.errors import BenchError, unknown
from bench.evaluation.recipes import FewShotRecipe, FineTuneRecipe, KnnRecipe, MilRecipe, ProbeRecipe
from bench.interfaces.settings import Architecture, Continued, PositiveFraction, RecipeSettings, Settings
from bench.suites.overrides import merged, validated

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
Stain = Literal["macenko", "reinhard"]


class Search(Settings):
    """The learning-rate search that every method gets."""

    factors: tuple[PositiveFloat, ...] = ()
    """Multiples of the method's learning rate to try. Without any, there is no search."""
    further: NonNegativeInt = 3
    """While the best trial is the lowest or the highest, so many more may go on past it, in like steps."""
    length: PositiveFraction = 0.1
    """Of each trial, as a fraction of the full run."""
    repeats: PositiveInt = 3


class SuiteRecipe(RecipeSettings):
    """Each value that is not at its default replaces the default of every method that takes the recipe."""

    view_size: PositiveInt | None = None

    @model_validator(mode="after")
    def _suits_the_optimiser(self) -> Self:
        if self.optimiser == "adamw" and self.learning_rate is None:
            raise ValueError("AdamW needs a learning_rate, since a method's own may be that of SGD")
        return self


class Budget(Architecture):
    """The part of a suite on which rows must agree to share a board."""

    pretraining: bool = True
    """Without it the suite compares finished encoders, and has no budget for them."""
    epochs: NonNegativeInt = 80
    """Zero scores each method's own backbone untrained."""
    batch_size: Annotated[int, Field(ge=2)] = 128
    repeats: PositiveInt = 10
    folds: Annotated[int, Field(ge=2)] = 5
    """Of cross-validation."""
    tuning: bool = False
    """Scores each target on its tuning data, and never on a tile that a board tests on."""
    max_training_tiles: PositiveInt | None = None
    max_test_tiles: PositiveInt | None = None
    stain: Stain | None = None
    """Normalises every tile, for pretraining and evaluation alike."""
    fast_features: bool = False
    """Frozen features in bf16 where the chip has it, which moves scores a little."""
    split_seed: NonNegativeInt = 0
    recipe: SuiteRecipe = SuiteRecipe()
    search: Search = Search()
    probe: ProbeRecipe = ProbeRecipe()
    knn: KnnRecipe = KnnRecipe()
    finetune: FineTuneRecipe = FineTuneRecipe()
    few_shot: FewShotRecipe = FewShotRecipe()
    mil: MilRecipe = MilRecipe()

    @property
    def architecture(self) -> Architecture:
        return Architecture(**{name: getattr(self, name) for name in Architecture.model_fields})


class Suite(Budget):
    description: str = ""
    sources: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    """Without any, the sources."""
    floors: tuple[str, ...] | None = None
    """Those that join every run. By default, all."""
    floor_stains: tuple[Stain, ...] = ()
    """Each floor also runs with each of these normalisations, unless the tiles already have one."""
    continued: Continued = Continued()
    """For the rows of `--init`, which it labels."""
    default_methods: tuple[str, ...] = ()
    default_protocols: tuple[str, ...] = ()
    """What runs if the command names none."""
    methods: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings by method name."""
    protocols: dict[str, dict[str, Any]] = Field(default_factory=dict)
    evaluators: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Of plug-ins. The built-in ones have keys of their own."""

    @property
    def budget(self) -> dict[str, Any]:
        """As records hold it."""
        return self.model_dump(mode="json", include=set(Budget.model_fields))


def as_key(name: str) -> str:
    """The suite's key for a built-in evaluator, or for a setting that was typed with hyphens."""
    key = name.replace("-", "_")
    return key if key.partition(".")[0] in Suite.model_fields else name


def load_suite(name: str) -> tuple[str, Suite]:
    """A built-in suite or a file, with the name that its records bear."""
    path = _locate(name, Path())
    if path.stem.lower() in BUILT_IN and path.read_bytes() != BUILT_IN[path.stem.lower()].read_bytes():
        raise BenchError(f"The records of {name} would pass for those of a built-in suite. Rename the file.")
    return path.stem, validated(Suite, _read(path, ()), f"in the suite {name}")


def _locate(name: str, beside: Path) -> Path:
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]
    if not name.lower().endswith(".toml"):
        raise unknown("suite", name, [*BUILT_IN, "FILE.toml"])
    path = beside / Path(name).expanduser()
    if not path.is_file():
        raise BenchError(f"There is no suite file {path}. Check the path.")
    return path.resolve()


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path in extended_by:
        raise BenchError(f"The suite {path} extends itself. Remove one `extends`.")
    limits.SUITE_BYTES.check(path.stat().st_size, path)
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is not TOML in UTF-8: {error}. Mend it or save it again.") from error
    table = {as_key(key): value for key, value in table.items()}
    # A plug-in's file lies beside the suite's.
    for key in ("sources", "targets", "default_methods", "default_protocols"):
        if isinstance(names := table.get(key), list):
            table[key] = [
                str(path.parent / Path(n).expanduser()) if str(n).endswith(".py") else n for n in names
            ]
    if "extends" not in table:
        return table
    parent = _locate(str(table.pop("extends")), path.parent)
    return merged(_read(parent, (*extended_by, path)), table)
