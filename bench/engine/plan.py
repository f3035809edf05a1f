"""Turns names and overrides into classes and settings, so that mistakes are found before any work starts."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from bench.codehash import code_digest
from bench.errors import BenchError, ImportFailed, unknown
from bench.interfaces.dataset import Dataset
from bench.interfaces.method import Method
from bench.interfaces.plugin import Plugin
from bench.interfaces.protocol import EvaluationName, Protocol
from bench.interfaces.settings import Settings
from bench.plugin_files import as_shared
from bench.progress import note
from bench.registry import DATASETS, METHODS, PROTOCOLS, Registry
from bench.suites.overrides import changed, differences, keys_of, validated
from bench.suites.suite import BUILT_IN, Suite, load_suite

RATE = "learning_rate"
WHOLE_MODELS = ("checkpoint", "folder")
"""Settings that hold the weights of one method."""
P = TypeVar("P", bound=Plugin)
Wanted = str | os.PathLike[str] | type[P] | Sequence[str | os.PathLike[str] | type[P]]
"""Names (also joined by commas), `all`, Python files or classes."""


@dataclass(frozen=True)
class Entrant:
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
    optional: bool = False
    """It came with `all`, so it is skipped if it is unavailable."""
    implied: bool = False
    """A floor that nobody asked for."""

    @property
    def trains(self) -> bool:
        return bool(self.method.stages) and getattr(self.config, "checkpoint", None) is None


@dataclass(frozen=True)
class Plan:
    suite_name: str
    suite: Suite
    changes: Mapping[str, Any]
    """What `--set` changed of the suite and the protocols."""
    entrants: tuple[Entrant, ...]
    protocols: tuple[Protocol, ...]
    sources: tuple[type[Dataset], ...]
    targets: tuple[type[Dataset], ...]
    seed: int
    broken: Mapping[str, ImportFailed]
    """Methods' files that did not import."""
    evaluations: tuple[EvaluationName, ...]
    """None: each protocol's default."""
    flags: Mapping[str, str]
    """The suite and any datasets that the user named, as another person would type them."""

    def evaluations_of(self, protocol: Protocol) -> tuple[EvaluationName, ...]:
        if not self.evaluations:
            return tuple(name for name in protocol.default_evaluations if name in protocol.evaluations)
        return tuple(name for name in self.evaluations if name in protocol.evaluations)


def make_plan(
    method: Wanted[Method] | None,
    protocol: Wanted[Protocol] | None,
    suite: str,
    source: Wanted[Dataset] | None,
    target: Wanted[Dataset] | None,
    settings: Mapping[str, object],
    seed: int,
    evaluation: str | Sequence[str] | None = None,
    *,
    has_targets: bool = True,
) -> Plan:
    if seed < 0:
        raise BenchError(f"--seed {seed} is negative. Use 0 or more.")
    name, original = load_suite(suite)
    method = original.default_methods if method is None else method
    protocol = original.default_protocols if protocol is None else protocol
    broken: dict[str, ImportFailed] = {}
    methods, protocols = resolve(METHODS, method, broken=broken), resolve(PROTOCOLS, protocol)
    settings, named = _split_by_method(settings, methods)
    _check_keys(settings, methods, protocols, any_method_key=bool(broken))
    _check_tables(original, methods, protocols)
    final = changed(original, {key: value for key, value in settings.items() if key in keys_of(Suite)})
    changes = differences(original, final)

    configured = []
    for kind in protocols:
        config = _suite_config(kind, final.protocols, "protocols")
        configured.append(kind(changed(config, _scoped(settings, "protocol"), "protocol.")))
        changes |= {
            f"protocol.{key}": value for key, value in differences(config, configured[-1].config).items()
        }

    floors = [kind for kind in METHODS.installed.values() if kind.floor and kind not in methods]
    asked = {(part if isinstance(part, str) else part.name).lower() for part in _parts(method)}
    implied = METHODS.installed.keys() - asked if "all" in asked else set()
    entrants = []
    for chosen in methods:
        own = _scoped(settings, "method") | named[chosen.name]
        entrants.append(replace(enter(chosen, final, own), optional=chosen.name in implied))
    from_checkpoint = any(getattr(entrant.config, "checkpoint", None) for entrant in entrants)
    if from_checkpoint and "vit.width" in changes and "vit.heads" not in settings:
        raise BenchError(
            "No checkpoint states a ViT's number of heads. With vit.width, also --set vit.heads."
        )
    entrants += [replace(enter(kind, final, {}), implied=True) for kind in floors]

    known: dict[str, type[Dataset]] = {}  # a file that is named twice runs twice; keep one of its classes

    def datasets(wanted: Wanted[Dataset], flag: str) -> tuple[type[Dataset], ...]:
        return tuple(known.setdefault(kind.name, kind) for kind in resolve(DATASETS, wanted, flag))

    declared = datasets(final.sources, "source") if final.sources else ()
    sources = declared if source is None else datasets(source, "source")
    # Whatever may be pretrained on keeps a fixed test part, also in a run that pretrains on less.
    final = final.model_copy(update={"sources": tuple(kind.name for kind in (*declared, *sources))})
    flags = {"suite": name if name.lower() in BUILT_IN else Path(suite).name}
    if source is not None:
        flags["source"] = ",".join(map(as_shared, sources))
    if not any(entrant.trains for entrant in entrants):
        sources = ()
    elif not sources:
        raise BenchError("No source is given. Name one with --source.")
    targets = datasets(final.targets if target is None else target, "target") if has_targets else ()
    if target is not None:
        flags["target"] = ",".join(map(as_shared, targets))
    rest = sources, targets, seed, broken, _evaluations(evaluation or (), protocols), flags
    return Plan(name, final, changes, tuple(entrants), tuple(configured), *rest)


def _evaluations(
    wanted: str | Sequence[str], protocols: Sequence[type[Protocol]]
) -> tuple[EvaluationName, ...]:
    known: tuple[EvaluationName, ...] = get_args(EvaluationName)
    text = wanted if isinstance(wanted, str) else ",".join(wanted)
    names = text.lower().replace(",", " ").split()
    for name in names:
        if name not in (*known, "all"):
            raise unknown("evaluation", name, known)
        if name != "all" and not any(name in protocol.evaluations for protocol in protocols):
            first, offered = protocols[0].name, ",".join(protocols[0].evaluations)
            raise BenchError(f"The protocol {first} has no evaluation {name}. Use --eval {offered}.")
    return tuple(name for name in known if {name, "all"} & set(names))


def enter(method: type[Method], suite: Suite, settings: Mapping[str, object]) -> Entrant:
    table = _method_table(method, suite)
    config = changed(_suite_config(method, {method.name: table}, "methods"), settings, "method.")
    if lacking := settings.keys() - keys_of(method.Config).keys():
        note(f"{method.name} has no setting {', '.join(sorted(lacking))} and runs without it.")
    given = frozenset({*settings, *table} - lacking)
    # A given rate is not searched, so even the default makes another row.
    shown = config.model_dump(mode="json", include={*method.always_shown, *given & {RATE}})
    variant = shown | differences(method.Config(), config)
    return Entrant(method, config, variant, code_digest(method), given, given.intersection(settings))


def _method_table(method: type[Method], suite: Suite) -> dict[str, Any]:
    """The suite's settings for it. A user's subclass inherits those whose defaults it has not changed."""
    own = suite.methods.get(method.name, {})
    parents = (base for base in method.__mro__[1:] if issubclass(base, Method) and "name" in vars(base))
    if (parent := next(parents, None)) is None or method.__module__.startswith("bench."):
        return own
    ours, theirs = dict(method.Config()), dict(parent.Config())
    kept = {key for key in ours.keys() & theirs.keys() if ours[key] == theirs[key]} - set(WHOLE_MODELS)
    return {key: value for key, value in _method_table(parent, suite).items() if key in kept} | own


def _parts(wanted: Wanted[P]) -> Iterator[str | type[P]]:
    for item in [wanted] if isinstance(wanted, str | os.PathLike | type) else wanted:
        if isinstance(item, type):
            yield item
        else:
            yield from filter(None, (part.strip() for part in os.fspath(item).split(",")))


def resolve(
    registry: Registry[P],
    wanted: Wanted[P],
    flag: str | None = None,
    broken: dict[str, ImportFailed] | None = None,
) -> list[type[P]]:
    """Given `broken`, files that fail to import go there, as long as something else can run."""
    found: dict[str, type[P]] = {}
    for part in _parts(wanted):
        try:
            plugins = registry.find(part)
        except ImportFailed as error:
            if broken is None:
                raise
            broken[str(part)] = error
            continue
        for plugin in plugins:
            if found.setdefault(plugin.name, plugin).__module__ != plugin.__module__:
                raise BenchError(f"Two {registry.kind}s are named '{plugin.name}'. Register another name.")
    if broken and not found:
        raise ImportFailed("\n".join(map(str, broken.values())))
    if not found:
        raise BenchError(f"No {flag or registry.kind} is given. Name one with --{flag or registry.kind}.")
    return list(found.values())


def _scoped(settings: Mapping[str, object], scope: str) -> dict[str, object]:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{scope}.")}


def _split_by_method(
    settings: Mapping[str, object], methods: Sequence[type[Method]]
) -> tuple[dict[str, object], dict[str, dict[str, object]]]:
    """The general settings, and by method those given as NAME.KEY. A name may itself hold dots."""
    owners = {
        f"{kind.name}.{key}".lower(): (kind.name, key) for kind in methods for key in keys_of(kind.Config)
    }
    general: dict[str, object] = {}
    named: dict[str, dict[str, object]] = {kind.name: {} for kind in methods}
    for typed, value in settings.items():
        if typed.lower() in owners and typed not in keys_of(Suite):
            name, key = owners[typed.lower()]
            named[name][key] = value
        else:
            general[typed] = value
    return general, named


def _suite_config(plugin: type[Method] | type[Protocol], tables: Mapping[str, Any], section: str) -> Settings:
    model: type[Settings] = plugin.Config
    return validated(model, tables.get(plugin.name, {}), "in the suite", f"{section}.{plugin.name}.")


def _check_keys(
    settings: Mapping[str, object],
    methods: Sequence[type[Method]],
    protocols: Sequence[type[Protocol]],
    *,
    any_method_key: bool,
) -> None:
    """With `any_method_key`, such a key may be that of a method which failed to import."""
    known = set(keys_of(Suite)) - {
        "description",
        "sources",
        "targets",
        "default_methods",
        "default_protocols",
    }
    known |= {f"method.{key}" for kind in methods for key in keys_of(kind.Config)}
    known |= {f"protocol.{key}" for kind in protocols for key in keys_of(kind.Config)}
    for key in sorted(settings.keys() - known):
        if key in ("eval", "evaluation"):
            raise BenchError(f"{key} is no --set key. Use --eval.")
        if key in ("seed", "device", "precision", "source", "sources", "target", "targets"):
            raise BenchError(f"{key} is no --set key. Use --{key.removesuffix('s')}.")
        if any_method_key and key.startswith("method."):
            continue
        name = key.rpartition(".")[0]
        if (name in METHODS.installed or ":" in name) and name not in (kind.name for kind in methods):
            names = ", ".join(kind.name for kind in methods)
            raise BenchError(
                f"--set {key} is for {name}, but --method names {names}. Use one of those names."
            )
        if name not in ("method", ""):
            known |= {f"{kind.name}.{own}" for kind in methods for own in keys_of(kind.Config)}
        raise unknown("--set key", key, known)
    for key in WHOLE_MODELS:
        takers = [kind.name for kind in methods if key in kind.Config.model_fields]
        if f"method.{key}" in settings and len(takers) > 1:
            raise BenchError(
                f"method.{key} holds one model, and would stand for {', '.join(takers)}. "
                f"Give each its own, as in --set {takers[0]}.{key}=PATH."
            )


def _check_tables(suite: Suite, methods: Sequence[type[Method]], protocols: Sequence[type[Protocol]]) -> None:
    """A misspelt name would leave its settings unused."""
    for what, names, known in [
        ("method", suite.methods, {*METHODS.installed, *METHODS.broken, *(kind.name for kind in methods)}),
        ("protocol", suite.protocols, {*PROTOCOLS.installed, *(kind.name for kind in protocols)}),
    ]:
        for name in sorted(names.keys() - known):
            if get_close_matches(name.lower(), known, cutoff=0.75):
                raise unknown(f"{what} in the suite:", name, known)
            note(f"The suite has settings for the {what} {name}, which is not in this run.")
