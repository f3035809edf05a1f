"""A method's settings: its defaults, under the suite's recipe and table, under what the user set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.cache import digest
from bench.codehash import code_digest
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.method import Method, Seen
from bench.interfaces.protocol import Protocol
from bench.interfaces.settings import Continued, Settings
from bench.progress import note
from bench.storage import content_hash
from bench.suites.overrides import changed, differences, flat, keys_of, validated
from bench.suites.suite import Suite, SuiteRecipe
from bench.training.recipe import Recipe

LR, STAIN = "learning_rate", "stain"
WHOLE_MODELS = ("checkpoint", "folder")
"""Settings that hold the weights of one method."""
Configurable = type[Method] | type[Protocol] | type[Evaluator]


@dataclass(frozen=True)
class MethodSpec:
    """A method with its settings."""

    method: type[Method]
    config: Settings
    variant: Mapping[str, Any]
    """The settings that are not the method's own defaults. They label its row."""
    code: str
    """A hash of the method's code."""
    given: frozenset[str] = frozenset()
    """The keys that the suite or the user set, even if to their defaults."""
    asked: frozenset[str] = frozenset()
    """Those that the user set."""
    swept: frozenset[str] = frozenset()
    """Those of `--sweep`."""
    optional: bool = False
    """It came with `all`, so it is skipped if it is unavailable."""
    implied: bool = False
    """A floor that nobody asked for."""
    init: "MethodSpec | None" = None
    """The frozen encoder that it starts from."""

    @property
    def name(self) -> str:
        """Tells it from the run's other methods."""
        swept = [f"{key}={value}" for key, value in flat(self.config.model_dump()) if key in self.swept]
        return f"{self.method.name} ({', '.join(swept)})" if swept else self.method.name

    @property
    def seen(self) -> Sequence[Seen]:
        """By the weights that it starts from."""
        return self.init.seen if self.init else self.method.seen(self.config)

    @property
    def trains(self) -> bool:
        return bool(self.method.stages) and getattr(self.config, "checkpoint", None) is None


def specify(
    method: type[Method], suite: Suite, settings: Mapping[str, object], init: MethodSpec | None = None
) -> MethodSpec:
    """`init` counts only if the method trains."""
    table = _method_table(method, suite)
    if not method.stages or (table | dict(settings)).get("checkpoint"):
        init = None
    recipe = _recipe(method, suite, settings.get("optimiser", table.get("optimiser", suite.recipe.optimiser)))
    if init:
        recipe.pop("view_size", None)  # it follows that encoder's input size
    config = changed(suite_config(method, {method.name: recipe | table}, "methods"), settings, "method.")
    if lacking := settings.keys() - keys_of(method.Config).keys():
        note(f"{method.name} has no setting {', '.join(sorted(lacking))} and runs without it.")
    given = frozenset({*settings, *table} - lacking)
    # A given learning rate is not searched, so even the default makes another row.
    shown = config.model_dump(mode="json", include={*method.always_shown, *given & {LR}})
    variant = shown | differences(method.Config(**recipe), config)
    if isinstance(config, Recipe) and config.optimiser != suite.recipe.optimiser:
        variant["optimiser"] = config.optimiser
    if method.member_path:  # a file may be saved again under its name
        variant["weights"] = digest(list(map(content_hash, method.downloads(config))))[:6]
    if init:
        variant |= {"init": init.method.name, **dict(flat(init.variant, "init."))}
        variant |= dict(flat(differences(Continued(), suite.continued), "continued."))
    asked = given.intersection(settings)
    return MethodSpec(method, config, variant, code_digest(method), given, asked, init=init)


def _recipe(method: type[Method], suite: Suite, optimiser: object) -> dict[str, Any]:
    """The suite's, as far as the method takes it. These count as its defaults, and label no row."""
    if not issubclass(method.Config, Recipe):
        return {}
    keys = set(method.Config.model_fields)
    if parent := _parent(method):
        keys = _inherited(method, parent)
    if str(optimiser).lower() == "own" or LR not in keys:  # a learning rate suits one optimiser
        keys -= {"optimiser", LR, "warmup", "weight_decay"}
    return {key: value for key, value in differences(SuiteRecipe(), suite.recipe).items() if key in keys}


def _method_table(method: type[Method], suite: Suite) -> dict[str, Any]:
    """The suite's settings for it. A user's subclass inherits those whose defaults it has not changed."""
    own = suite.methods.get(method.name, {})
    if (parent := _parent(method)) is None:
        return own
    kept = _inherited(method, parent)
    return {key: value for key, value in _method_table(parent, suite).items() if key in kept} | own


def _parent(method: type[Method]) -> type[Method] | None:
    """The registered method that a user's own extends."""
    if method.__module__.startswith("bench."):
        return None
    return next(
        (base for base in method.__mro__[1:] if issubclass(base, Method) and "name" in vars(base)), None
    )


def _inherited(method: type[Method], parent: type[Method]) -> set[str]:
    ours, theirs = dict(method.Config()), dict(parent.Config())
    return {key for key in ours.keys() & theirs.keys() if ours[key] == theirs[key]} - set(WHOLE_MODELS)


def suite_config(plugin: Configurable, tables: Mapping[str, Any], section: str) -> Settings:
    model: type[Settings] = plugin.Config
    return validated(model, tables.get(plugin.name, {}), "in the suite", f"{section}.{plugin.name}.")
