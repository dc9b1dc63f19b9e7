"""Decides whether a start can come from the cache, and otherwise saves it there once its first answer is out."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jumar.backends.cpu import CpuDefaults
from jumar.backends.cpu.native import Kernels
from jumar.backends.cpu.self_check import choose_build
from jumar.config.compilation import parse_compilation_config
from jumar.config.environment import cache_cap
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import JumarError
from jumar.executor.executor import Executor, ReplicaExecutor
from jumar.executor.startup_cache.identity import code_digest, entry_key, file_stamps
from jumar.executor.startup_cache.replay import CachedExecutor, TapeRunner
from jumar.executor.startup_cache.store import Store, Unusable
from jumar.executor.summary import describe_sizes, log_memory
from jumar.host import host_memory, threads_per_rank
from jumar.loading.hub import ModelSource
from jumar.loading.model_config import with_longrope
from jumar.logs import log
from jumar.models.registry import ModelRegistry
from jumar.ops.limits import Memory
from jumar.plugins import outside_plugins
from jumar.steps import Capacity, StepPlan
from jumar.worker.sizing import Footprint, MemoryProfile, Sizing, fit

if TYPE_CHECKING:
    from jumar.executor.startup_cache.export import Export
    from jumar.executor.startup_steps import StartupSteps

_NOT_SAVED = "This start is not saved for the next: %s."
_IDLE_SECONDS = 1.0
_MOST_MISSED_ROOM = 1.25  # free memory differs from start to start, which alone is not worth a new entry


def _obstacle(options: EngineOptions, model: ModelConfig) -> str | None:
    """What needs torch, as far as can be told without it."""
    reasons = {
        "its workers are processes of their own": options.workers_are_children,
        "it takes images; language_model_only leaves them out": model.images,
        "it pools": model.pooling,
        "enable_lora is set": options.enable_lora,
        "it drafts with a model": options.speculation and options.speculation.runs_a_model,
        "its graphs are not verified": options.enforce_eager or not options.verify_graphs,
        "its weights are random": options.load_format == "dummy",
        "a plugin is installed": outside_plugins(),
        "a model class has been registered": ModelRegistry.has_outside_models(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


class StartupCache:
    """One start's use of the cache. Call `load`, and if that gives nothing, `note_files` and then `saving`."""

    def __init__(self, options: EngineOptions, model: ModelConfig) -> None:
        self._options, self._model = options, with_longrope(model, options.max_model_len)
        self._is_on = bool(options.enable_startup_cache and cache_cap() and options.device in ("auto", "cpu"))
        self._obstacle = _obstacle(options, model) if self._is_on else None
        try:
            self._store = Store()
        except Unusable as error:
            self._obstacle = str(error)
        self._stamps: dict[str, Any] = {}

    def has_entry(self) -> bool:
        """Whether `load` has something to try. It may still turn out to be stale."""
        if not self._is_on or self._obstacle:
            return False
        try:
            self._kernels = Kernels(choose_build(), threads_per_rank(self._options.data_parallel_size))
        except JumarError:  # which matters only if the device is the CPU, whose back end then raises it again
            self._is_on = False
            return False
        try:
            self._key = entry_key(self._options, self._model, self._kernels)
        except Unusable as error:
            self._obstacle = str(error)
            return False
        self._had_entry = self._store.has(self._key)
        return self._had_entry

    def load(self, source: ModelSource, restart: bool) -> Executor | None:
        if not self.has_entry():
            return None
        try:
            self._store.remove_unfinished()
            return self._load(source, self._kernels, restart)
        except (Unusable, OSError, MemoryError) as error:
            log.info("The saved start is not used: %s.", error)
            return None

    def _load(self, source: ModelSource, kernels: Kernels, restart: bool) -> Executor:
        options, model = self._options, self._model
        with self._store.open(self._key) as (manifest, weights):
            if manifest["code"] != code_digest(kernels):
                raise Unusable("Jumar or torch has changed")
            if manifest["files"] != file_stamps(source.weight_files()):
                raise Unusable("the checkpoint has changed")
            profile, sizing = self._fit(manifest, kernels, restart)
            tapes = TapeRunner(manifest, weights, kernels)
        if tapes.probe() != manifest["probe"]:
            raise Unusable("it does not reproduce its own logits")
        log_memory(
            profile, sizing, options, model, parse_compilation_config(options.compilation_config, False)
        )
        report = manifest["graphs"]
        log.info(
            "graphs: %s, %s, verified, from the start-up cache",
            report["mode"],
            describe_sizes(report["sizes"]),
        )
        return CachedExecutor(tapes, sizing.reported([profile.footprint]), options, model, report)

    def _fit(self, manifest: dict[str, Any], kernels: Kernels, restart: bool) -> tuple[MemoryProfile, Sizing]:
        """Size the engine as a first start would now. The scheduler may use less than the tapes were made for."""
        (total, free), sharing = host_memory(), self._options.data_parallel_size
        memory = Memory(total // sharing, min(free, total // sharing) if restart else free // sharing)
        footprint, saved = Footprint(**manifest["footprint"]), Capacity(**manifest["capacity"])
        sizing = fit(self._options, self._model, CpuDefaults, memory, footprint, sharing)
        sizes = list(zip(astuple(sizing.capacity), astuple(saved), strict=True))
        # At a restart requests are waiting, and would gain nothing from more room than they had.
        misses_room = not restart and any(now > then * _MOST_MISSED_ROOM for now, then in sizes)
        if misses_room or sizing.capacity.window != saved.window:
            raise Unusable("it was made for another amount of free memory")
        capacity = Capacity(*map(min, sizes))
        length = self._options.max_model_len or self._model.max_model_len
        if self._options.max_model_len and capacity.max_model_len < length:
            raise Unusable("it was made for a shorter context")
        sizing = Sizing(capacity, footprint, length if capacity.max_model_len < length else None)
        names = kernels.describe(), manifest["dtype"], manifest["cache_dtype"]
        return MemoryProfile(*names, memory, footprint, frozenset(), tuple(manifest["notes"])), sizing

    def note_files(self, files: Iterable[Path] | None) -> None:
        """Call before the weights are read, so that a file which changes meanwhile makes the entry stale."""
        if self._is_on and not self._obstacle:
            self._stamps["files"] = file_stamps(files or ())

    def saving(self, steps: "StartupSteps", capacity: Capacity) -> Executor | None:
        """If this start can be saved, an executor for its workers that sees to it."""
        if not self._is_on or steps.spec.backend.device_type != "cpu" or steps.spec.backend.isolated:
            return None
        try:
            exported = self._export(steps)
        except (Unusable, OSError) as error:
            log.info(_NOT_SAVED, error)
            return None
        return _SavingExecutor(steps, capacity, _Saver(partial(self._save, exported)))

    def _save(self, exported: "Export") -> None:
        if not self._had_entry and self._store.has(self._key):
            return  # a replica that started beside this one has saved the same
        try:
            self._store.write(self._key, exported.manifest, exported.weights)
        except (Unusable, OSError) as error:
            log.info(_NOT_SAVED, error)

    def _export(self, steps: "StartupSteps") -> "Export":
        from jumar.executor.startup_cache.export import export
        from jumar.executor.workers import InlineWorker

        if self._obstacle:
            raise Unusable(self._obstacle)
        if any(base.__name__ == "TransformersLM" for base in steps.spec.model_class.__mro__):
            raise Unusable("it runs through transformers")
        self._stamps["code"] = code_digest(self._kernels)
        assert isinstance(steps.workers, InlineWorker) and steps.workers.worker
        worker = steps.workers.worker
        exported, profile = export(worker), worker.memory_profile
        exported.manifest.update(
            self._stamps,
            model=self._model.name,
            footprint=asdict(profile.footprint),
            dtype=profile.dtype,
            cache_dtype=profile.cache_dtype,
            notes=profile.notes,
            graphs=worker.graph_report(),
        )
        return exported


class _Saver(threading.Thread):
    """Writes an entry once the first answer is out, or no request has come. A program waits for it at exit."""

    def __init__(self, save: Callable[[], None]) -> None:
        super().__init__(name="jumar-startup-cache")
        self._save = save
        self.has_request = False
        self.is_due = threading.Event()
        self.start()

    def run(self) -> None:
        while not self.is_due.wait(_IDLE_SECONDS) and self.has_request and threading.main_thread().is_alive():
            pass
        self._save()
        del self._save  # which holds the weights


class _SavingExecutor(ReplicaExecutor):
    def __init__(self, steps: "StartupSteps", capacity: Capacity, saver: _Saver) -> None:
        super().__init__(steps.workers, steps.placement, capacity, max_in_flight=1)
        self._saver = saver

    def submit(self, plan: StepPlan) -> None:
        self._saver.has_request = True
        if plan.released:
            self._saver.is_due.set()
        super().submit(plan)

    def close(self) -> None:
        self._saver.is_due.set()
        if self._saver is not threading.current_thread():  # a garbage collection may close it on any thread
            self._saver.join()
        super().close()
