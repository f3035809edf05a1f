"""Turns names and overrides into classes and settings, so that mistakes are found before any work starts."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from itertools import product
from numbers import Integral
from pathlib import Path
from typing import Any, TypeVar

from bench.cache import digest
from bench.codehash import code_digest
from bench.engine.method_spec import STAIN, WHOLE_MODELS, Configurable, MethodSpec, specify, suite_config
from bench.errors import BenchError, ImportFailed, unknown
from bench.evaluation.metrics import MAIN_METRICS
from bench.interfaces.dataset import Dataset
from bench.interfaces.evaluator import Evaluator
from bench.interfaces.method import Method
from bench.interfaces.plugin import Plugin
from bench.interfaces.protocol import Protocol
from bench.plugin_files import as_shared
from bench.progress import note
from bench.registry import DATASETS, EVALUATORS, METHODS, PROTOCOLS, Registry
from bench.suites.overrides import changed, differences, keys_of
from bench.suites.suite import BUILT_IN, Budget, Suite, as_key, load_suite
from bench.tiles.catalogue import never_added

P = TypeVar("P", bound=Plugin)
Wanted = str | os.PathLike[str] | type[P] | Sequence[str | os.PathLike[str] | type[P]]
"""Names (also joined by commas), `all`, Python files or classes."""


@dataclass(frozen=True)
class Plan:
    suite_name: str
    suite: Suite
    changes: Mapping[str, Any]
    """What `--set` changed of the suite, the protocols and the evaluators."""
    methods: tuple[MethodSpec, ...]
    protocols: tuple[Protocol, ...]
    evaluators: Mapping[str, Evaluator]
    """By name, all that the run may use."""
    evaluator_code: Mapping[str, str]
    """A hash for each."""
    evaluations: tuple[str, ...]
    """Those of `--eval`. None: each protocol's default."""
    sources: tuple[type[Dataset], ...]
    """Those that are pretrained on."""
    named_sources: tuple[type[Dataset], ...]
    """Those of the run's cells, even if no method trains."""
    targets: tuple[type[Dataset], ...]
    held_out: tuple[type[Dataset], ...]
    """The datasets whose test tiles are not pretrained on. In a run, its targets."""
    skipped_targets: Mapping[str, str]
    """The suite's that are not on this machine, each with what to tell the user."""
    seeds: tuple[int, ...]
    broken: Mapping[str, ImportFailed]
    """Methods' files that did not import."""
    flags: Mapping[str, str]
    """The suite and any datasets that the user named, as another person would type them."""

    def evaluators_of(self, protocol: Protocol) -> list[Evaluator]:
        names = self.evaluations or protocol.default_evaluations
        return [self.evaluators[name] for name in names if _offers(protocol, name)]

    def changes_for(self, protocol: Protocol, evaluator: Evaluator) -> dict[str, Any]:
        keys = {*keys_of(Suite), *(f"{evaluator.name}.{key}" for key in keys_of(evaluator.Config))}
        own = differences(suite_config(type(protocol), self.suite.protocols, "protocols"), protocol.config)
        changes = {key: value for key, value in self.changes.items() if key in keys}
        return changes | {f"protocol.{key}": value for key, value in own.items()}


def make_plan(
    method: Wanted[Method] | None,
    protocol: Wanted[Protocol] | None,
    suite: str | os.PathLike[str] | None,
    source: Wanted[Dataset] | None,
    target: Wanted[Dataset] | None,
    settings: Mapping[str, object] | None = None,
    seed: int | Iterable[int] = 0,
    evaluation: Wanted[Evaluator] | None = None,
    *,
    sweep: Mapping[str, object] | None = None,
    init: Wanted[Method] | None = None,
    has_targets: bool = True,
) -> Plan:
    if suite is None:
        suite = "adapt" if init and source else "demo"
    seeds, (name, original) = _seeds(seed), load_suite(os.fspath(suite))
    method = original.default_methods if method is None else method
    protocol = original.default_protocols if protocol is None else protocol
    broken: dict[str, ImportFailed] = {}
    methods, protocols = resolve(METHODS, method, broken=broken), resolve(PROTOCOLS, protocol)
    asked = _evaluators(evaluation, protocols) if evaluation else []
    defaults = ["probe", *(name for kind in protocols for name in kind.default_evaluations if not asked)]
    evaluators = list({kind.name: kind for kind in (*resolve(EVALUATORS, defaults), *asked)}.values())
    encoder = _encoder_of_init(init)
    settings, of_init = _split_off_init(
        {as_key(key): value for key, value in (settings or {}).items()}, encoder
    )
    if encoder and not encoder.stages:  # it has a row, and is configured as any other
        methods = resolve(METHODS, [*methods, encoder])
        encoder = next(kind for kind in methods if kind.name == encoder.name)
    settings, named = _split_by_name(settings, [*methods, *protocols, *evaluators])
    _check_keys(settings, methods, protocols, evaluators, any_method_key=bool(broken))
    _check_tables(original, methods, protocols, evaluators)
    final = changed(original, {key: value for key, value in settings.items() if key in keys_of(Suite)})
    changes = differences(original, final)

    configured_protocols = []
    for kind in protocols:
        config = suite_config(kind, final.protocols, "protocols")
        configured_protocols.append(
            kind(changed(config, _scoped(settings, "protocol") | named[kind], "protocol."))
        )
    configured = {}
    for evaluator in evaluators:
        if as_key(evaluator.name) in Suite.model_fields:
            config = getattr(final, as_key(evaluator.name))
        else:
            usual = suite_config(evaluator, final.evaluators, "evaluators")
            config = changed(usual, named[evaluator], f"{evaluator.name}.")
            changes |= {f"{evaluator.name}.{key}": value for key, value in differences(usual, config).items()}
        configured[evaluator.name] = evaluator(config)

    shared, start = _scoped(settings, "method"), None
    if encoder:
        if not encoder.stages:
            methods.remove(encoder)
            usable = {key: shared[key] for key in shared.keys() & keys_of(encoder.Config).keys()}
            of_init = usable | named[encoder] | of_init
        start = replace(specify(encoder, final, of_init), implied=True)
    specs, swept = [], _sweeps(sweep or {}, methods)
    for chosen in methods:
        for spec in _swept(chosen, final, shared | named[chosen], swept[chosen], start):
            specs.append(replace(spec, optional=_came_with_all(chosen, method)))
    if not final.pretraining:
        specs = _finished(specs, name)
    if start:
        _require_continued(start, specs, changes)
        specs.append(start)
    from_checkpoint = any(getattr(spec.config, "checkpoint", None) for spec in specs)
    if from_checkpoint and "vit.width" in changes and "vit.heads" not in settings:
        raise BenchError(
            "No checkpoint states a ViT's number of heads. With vit.width, also --set vit.heads."
        )
    specs += [replace(spec, implied=True) for spec in _lacking_floors(final, specs)]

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
    named_sources = sources
    if not any(spec.trains for spec in specs):
        sources = ()
    elif not sources:
        raise BenchError("No source is given. Name one with --source.")
    targets: tuple[type[Dataset], ...] = ()
    if has_targets:
        targets = datasets((final.targets or named_sources) if target is None else target, "target")
    skipped = never_added(targets, sources)
    if target is not None or len(skipped) == len(targets):
        skipped = {}  # the run then stops, and names what is missing
    targets = tuple(kind for kind in targets if kind not in skipped)
    if target is not None:
        flags["target"] = ",".join(map(as_shared, targets))
    return Plan(
        suite_name=name,
        suite=final,
        changes=changes,
        methods=tuple(specs),
        protocols=tuple(configured_protocols),
        evaluators=configured,
        evaluator_code={kind.name: code_digest(kind) for kind in evaluators},
        evaluations=tuple(kind.name for kind in asked),
        sources=sources,
        named_sources=named_sources,
        targets=targets,
        held_out=targets,
        skipped_targets={kind.name: reason for kind, reason in skipped.items()},
        seeds=seeds,
        broken=broken,
        flags=flags,
    )


def _encoder_of_init(init: Wanted[Method] | None) -> type[Method] | None:
    if init is None:
        return None
    encoder, *others = resolve(METHODS, init, "init")
    if others:
        raise BenchError("--init takes one encoder. Run again for each of the others.")
    return encoder


def _split_off_init(
    settings: Mapping[str, object], encoder: type[Method] | None
) -> tuple[dict[str, object], dict[str, object]]:
    """The other settings, and those given as init.KEY."""
    if encoder is None:
        return dict(settings), {}
    own, known = _scoped(settings, "init"), keys_of(encoder.Config)
    for key in sorted(own.keys() - known.keys()):
        raise unknown("--set key", f"init.{key}", (f"init.{key}" for key in known))
    return {key: value for key, value in settings.items() if not key.startswith("init.")}, own


def _require_continued(start: MethodSpec, specs: Sequence[MethodSpec], changes: Mapping[str, Any]) -> None:
    if start.trains:
        hint = "Export it, and give that folder"
        if "checkpoint" in keys_of(start.method.Config):
            hint += ", or add --set init.checkpoint=FILE"
        raise BenchError(f"--init needs a finished encoder, and {start.name} has yet to be trained. {hint}.")
    if not any(spec.trains for spec in specs):
        raise BenchError("--init needs a method that trains. Name one with --method.")
    if "recipe.view_size" in changes:
        raise BenchError("With --init, views follow the encoder's size. Use --set method.view_size.")


def _came_with_all(method: type[Method], wanted: Wanted[Method]) -> bool:
    typed = {(part if isinstance(part, str) else part.name).lower() for part in _parts(wanted)}
    return "all" in typed and method.name in METHODS.names and method.name not in typed


def _finished(specs: Sequence[MethodSpec], suite: str) -> list[MethodSpec]:
    """For a suite without pretraining."""
    if asked := [spec.name for spec in specs if spec.trains and not spec.optional]:
        raise BenchError(
            f"The suite {suite} pretrains nothing, and {asked[0]} has to be trained. Use another suite, or "
            "give the folder of its export as --method."
        )
    return [spec for spec in specs if not spec.trains]


def _lacking_floors(suite: Suite, specs: Sequence[MethodSpec]) -> list[MethodSpec]:
    """A floor that the user names stands for its plain form, whatever its settings."""
    floors, named = _floors(suite), {spec.method for spec in specs}
    lacking = [specify(kind, suite, {}) for kind in floors if kind not in named]
    if suite.stain:
        return lacking
    for stain, kind in product(suite.floor_stains, floors):
        if STAIN in keys_of(kind.Config):
            spec = replace(specify(kind, suite, {STAIN: stain}), swept=frozenset({STAIN}))
            if not any(one.method is kind and one.config == spec.config for one in (*specs, *lacking)):
                lacking.append(spec)
    return lacking


def _floors(suite: Suite) -> list[type[Method]]:
    floors = {kind.name: kind for kind in METHODS.floors}
    for name in sorted(set(suite.floors or ()) - set(METHODS.names)):
        raise unknown("floor in the suite:", name, floors)
    return [kind for name, kind in floors.items() if suite.floors is None or name in suite.floors]


def _seeds(wanted: int | Iterable[int]) -> tuple[int, ...]:
    seeds = list(wanted) if isinstance(wanted, Iterable) else [wanted]
    if not seeds or not all(isinstance(seed, Integral) and seed >= 0 for seed in seeds):
        raise BenchError(f"{wanted!r} is no seed or list of seeds. Use whole numbers of 0 or more.")
    return tuple(dict.fromkeys(map(int, seeds)))


def _offers(protocol: Protocol | type[Protocol], evaluation: str) -> bool:
    return protocol.evaluations is None or evaluation in protocol.evaluations


def _evaluators(wanted: Wanted[Evaluator], protocols: Sequence[type[Protocol]]) -> list[type[Evaluator]]:
    """The built-in ones first, in the order of the suite's keys."""
    parts: list[str | type[Evaluator]] = []
    for part in _parts(wanted):
        parts += part.split() if isinstance(part, str) and not part.endswith(".py") else [part]
    found, order = resolve(EVALUATORS, parts, "eval"), list(Budget.model_fields)
    for kind in found:
        if "all" not in map(str.lower, map(str, parts)) and not any(
            _offers(one, kind.name) for one in protocols
        ):
            first, offered = protocols[0].name, ",".join(protocols[0].evaluations or ())
            raise BenchError(f"The protocol {first} has no evaluation {kind.name}. Use --eval {offered}.")
        if kind.main_metric not in MAIN_METRICS:
            raise unknown(f"main metric of {kind.name}:", kind.main_metric, MAIN_METRICS)
        if as_key(kind.name) in (
            *Suite.model_fields,
            "method",
            "protocol",
        ) and not kind.__module__.startswith("bench."):
            raise BenchError(f"{kind.name} is a key of --set. Register the evaluator under another name.")
    return sorted(
        found, key=lambda kind: order.index(as_key(kind.name)) if as_key(kind.name) in order else len(order)
    )


def _sweeps(
    sweep: Mapping[str, object], methods: Sequence[type[Method]]
) -> dict[type[Method], dict[str, object]]:
    """For each method, the values of those swept keys that it has."""
    general, named = _split_by_name(sweep, methods)
    known = {
        f"{scope}.{key}"
        for kind in methods
        for scope in ("method", kind.name)
        for key in keys_of(kind.Config)
    }
    for key in sorted(general.keys() - known):
        raise unknown("--sweep key", key, known)
    shared = _scoped(general, "method")
    return {
        kind: {key: shared[key] for key in shared if key in keys_of(kind.Config)} | named[kind]
        for kind in methods
    }


def _swept(
    method: type[Method],
    suite: Suite,
    settings: Mapping[str, object],
    sweep: Mapping[str, object],
    init: MethodSpec | None,
) -> list[MethodSpec]:
    """One for each combination of the values."""
    lists = []
    for key, values in sweep.items():
        if key in settings:
            raise BenchError(f"{key} of {method.name} is given by both --set and --sweep. Keep one.")
        if isinstance(values, str):
            values = [part.strip() for part in re.split(r",(?![^[]*\])", values) if part.strip()]
        if not isinstance(values, Iterable) or not (listed := list(values)):
            raise BenchError(f"--sweep gives {key} no list of values. Write it as in method.{key}=a,b,c.")
        lists.append(listed)
    specs = {}
    for combination in product(*lists):
        spec = specify(method, suite, {**settings, **dict(zip(sweep, combination, strict=True))}, init)
        specs[digest(spec.config)] = replace(spec, swept=frozenset(sweep))
    return list(specs.values())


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
            earlier = found.setdefault(plugin.name, plugin)
            if earlier.__module__ != plugin.__module__:
                raise BenchError(f"Two {registry.kind}s are named '{plugin.name}'. Register another name.")
            if earlier.member_path != plugin.member_path:
                raise BenchError(
                    f"{earlier.member_path} and {plugin.member_path} would both be named {plugin.name}. "
                    "Run the command from a folder above both."
                )
    if broken and not found:
        raise ImportFailed("\n".join(map(str, broken.values())))
    if not found:
        raise BenchError(f"No {flag or registry.kind} is given. Name one with --{flag or registry.kind}.")
    return list(found.values())


def _scoped(settings: Mapping[str, object], scope: str) -> dict[str, object]:
    return {key.partition(".")[2]: value for key, value in settings.items() if key.startswith(f"{scope}.")}


def _split_by_name(
    settings: Mapping[str, object], plugins: Sequence[Configurable]
) -> tuple[dict[str, object], dict[Configurable, dict[str, object]]]:
    """The general settings, and by plug-in those given as NAME.KEY. A name may itself hold dots."""
    owners = {
        f"{name}.{key}".lower(): (kind, key)
        for kind in plugins
        for name in filter(None, [kind.name, kind.typed_name])
        for key in keys_of(kind.Config)
    }
    general: dict[str, object] = {}
    named: dict[Configurable, dict[str, object]] = {kind: {} for kind in plugins}
    for typed, value in settings.items():
        if typed.lower() in owners and typed.lower() not in keys_of(Suite):
            kind, key = owners[typed.lower()]
            named[kind][key] = value
        else:
            general[typed] = value
    return general, named


def _check_keys(
    settings: Mapping[str, object],
    methods: Sequence[type[Method]],
    protocols: Sequence[type[Protocol]],
    evaluators: Sequence[type[Evaluator]],
    *,
    any_method_key: bool,
) -> None:
    """With `any_method_key`, such a key may be that of a method which failed to import."""
    known = set(keys_of(Suite)) - {
        "description",
        "sources",
        "targets",
        "floors",
        "floor_stains",
        "pretraining",
        "default_methods",
        "default_protocols",
    }
    known |= {f"method.{key}" for kind in methods for key in keys_of(kind.Config)}
    known |= {f"protocol.{key}" for kind in protocols for key in keys_of(kind.Config)}
    plugins: list[Configurable] = [*methods, *protocols, *evaluators]
    for key in sorted(settings.keys() - known):
        if key in ("eval", "evaluation"):
            raise BenchError(f"{key} is no --set key. Use --eval.")
        if key in ("seed", "device", "precision", "source", "sources", "target", "targets"):
            raise BenchError(f"{key} is no --set key. Use --{key.removesuffix('s')}.")
        if any_method_key and key.startswith("method."):
            continue
        name = key.rpartition(".")[0]
        if (name in METHODS.names or ":" in name) and name not in (kind.name for kind in methods):
            names = ", ".join(kind.name for kind in methods)
            raise BenchError(
                f"--set {key} is for {name}, but --method names {names}. Use one of those names."
            )
        if name not in ("method", ""):
            known |= {f"{kind.name}.{own}" for kind in plugins for own in keys_of(kind.Config)}
        raise unknown("--set key", key, known)
    for key in WHOLE_MODELS:
        takers = [kind.name for kind in methods if key in kind.Config.model_fields]
        if f"method.{key}" in settings and len(takers) > 1:
            raise BenchError(
                f"method.{key} holds one model, and would stand for {', '.join(takers)}. "
                f"Give each its own, as in --set {takers[0]}.{key}=PATH."
            )


def _check_tables(
    suite: Suite,
    methods: Sequence[type[Method]],
    protocols: Sequence[type[Protocol]],
    evaluators: Sequence[type[Evaluator]],
) -> None:
    """A misspelt name would leave its settings unused."""
    for name in sorted(set(map(as_key, suite.evaluators)) & Suite.model_fields.keys()):
        raise BenchError(f"The suite has a table [evaluators.{name}]. Write it as [{name}].")
    for what, names, known in [
        ("method", suite.methods, {*METHODS.names, *METHODS.broken, *(kind.name for kind in methods)}),
        ("protocol", suite.protocols, {*PROTOCOLS.names, *(kind.name for kind in protocols)}),
        ("evaluator", suite.evaluators, {*EVALUATORS.names, *(kind.name for kind in evaluators)}),
    ]:
        for name in sorted(names.keys() - known):
            if get_close_matches(name.lower(), known, cutoff=0.75):
                raise unknown(f"{what} in the suite:", name, known)
            note(f"The suite has settings for the {what} {name}, which is not in this run.")
