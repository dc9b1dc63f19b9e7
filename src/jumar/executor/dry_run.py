"""Start-up without the weights: the real model is measured, and a shrunken one is audited and captured."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from jumar.config.graphs import GraphMode
from jumar.config.model import ModelConfig
from jumar.config.options import EngineOptions
from jumar.errors import ConfigError, JumarError, ModelError
from jumar.executor.placement import Placement
from jumar.executor.spec import make_spec
from jumar.executor.startup_steps import StartupSteps
from jumar.executor.summary import describe_stages, option_notes
from jumar.graph_reports import graph_report, merge_stage_reports
from jumar.graphs.findings import Findings
from jumar.loading.hub import ModelSource
from jumar.logs import format_bytes
from jumar.models.conversions import shrink
from jumar.ops.backend import Memory, TooFewDevices, find_backend
from jumar.ops.group import DeviceSlot
from jumar.ops.planned import PlannedDevice, find_planned_device
from jumar.quantization import format_of
from jumar.steps import Capacity
from jumar.worker.memory import with_scratch_cache
from jumar.worker.sizing import MemoryProfile
from jumar.worker.spec import WorkerSpec

_SCRATCH_BLOCKS = 16
_MOST_SHRUNKEN_BYTES = 2**30
_AMPLE = Memory(2**62, 2**62)


@dataclass
class CheckReport:
    """What `jumar check --json` prints. A value is None if an earlier problem kept it from being found."""

    model: str
    architecture: str | None = None
    task: str | None = None
    replicas: int | None = None
    """The sizes below are those of one worker of one replica."""
    device: str | None = None
    dtype: str | None = None
    weight_format: str | None = None
    kv_cache_dtype: str | None = None
    free_memory_bytes: int | None = None
    weight_bytes: int | None = None
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    graphs: dict[str, Any] = field(
        default_factory=lambda: graph_report(
            GraphMode.NONE, (), False, (), (), (), {"replayed": 0, "eager": 0}
        )
    )
    notes: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why the engine would not start."""


def dry_run(
    options: EngineOptions, model: ModelConfig, report: CheckReport, device_memory: int | None = None
) -> None:
    """Fill in the report from the steps of `start_executor`, with a shrunken model wherever they need weights."""
    on_cluster = options.distributed_executor_backend == "ray"
    try:
        planned = find_planned_device(options.device, device_memory)
        spec = make_spec(options, model, planned)
        report.architecture = spec.model_class.__name__
        if on_cluster:
            _review_cluster(spec, report)
        whole = _start_here(spec)
        with closing(whole):
            if files := _weights_at_hand(options):
                whole.untie(files)
            capacity, kinds = _measure(whole, report)
            if planned:
                with _if_it_shrinks(report):
                    _plan_shrunken(whole, capacity, kinds, report)
        if not planned:
            with _if_it_shrinks(report):
                _capture_shrunken(whole.spec, capacity, kinds, report)
    except JumarError as error:
        if on_cluster and isinstance(error, TooFewDevices):
            report.not_checked.append(
                f"Memory and graphs: a dry run needs a device on this machine for each of {options.ranks} ranks."
            )
        else:
            report.problems.append(str(error))
        return
    report.not_checked.append("The weight files: their tensors' names, shapes and values.")
    if planned:
        report.not_checked.append(
            f"The {planned.name} itself: its free memory, whether its driver can capture, and its own operators. "
            "Run `jumar check` on that machine, without --device."
        )
    elif spec.backend.isolated:
        report.not_checked.append("The streams and memory that the whole model's graphs take on the device.")
    else:
        report.not_checked.append(
            "Any accelerator: whether its driver can capture, its streams and memory, and host reads inside "
            "its own operators. Run `jumar check` on that machine."
        )


def _weights_at_hand(options: EngineOptions) -> list[Path]:
    """The weight files, if the model is a folder that has them. None are downloaded."""
    with suppress(ModelError):
        if options.load_format != "dummy" and Path(options.model).expanduser().is_dir():
            return ModelSource(options.model).weight_files()
    return []


def _review_cluster(spec: WorkerSpec, report: CheckReport) -> None:
    from jumar.executor.ray.cluster import require_ray
    from jumar.executor.ray.workers import demand_of

    try:
        require_ray()
        if not issubclass(spec.backend, PlannedDevice):
            demand_of(spec)
    except ConfigError as error:
        report.problems.append(str(error))
    report.not_checked.append(
        f"The Ray cluster: whether it has room for {spec.options.ranks * spec.options.data_parallel_size} "
        "worker(s), and Jumar and the model on each host. The ranks ran here, and memory is as if each "
        "tensor-parallel group had a host like this one."
    )


def _start_here(spec: WorkerSpec) -> StartupSteps:
    options = spec.options
    if options.distributed_executor_backend != "ray":
        return StartupSteps(spec)
    slots = [DeviceSlot(rank, options.tensor_parallel_size) for rank in range(options.ranks)]
    return StartupSteps(spec, placement=Placement(slots))


def _measure(steps: StartupSteps, report: CheckReport) -> tuple[Capacity, dict[str, int]]:
    profiles = steps.profile_memory()
    kinds = {name: count for own in steps.workers.call("layer_kinds") for name, count in own.items()}
    _record_profile(max(profiles, key=lambda profile: profile.footprint.weights), report)
    report.weight_format = format_of(steps.spec.model.quantization).describe(profiles[0].dtype)
    try:
        sizing = steps.fit(profiles)
    except ConfigError as error:
        # The graphs are still worth checking, for the machine that it will fit on.
        capacity = steps.fit([replace(profile, memory=_AMPLE) for profile in profiles]).capacity
        report.problems.append(str(error))
        report.kv_cache_bytes = report.kv_cache_tokens = 0
        return capacity, kinds
    profile = profiles[sizing.stage]
    _record_profile(profile, report)
    report.kv_cache_bytes, report.kv_cache_tokens = sizing.cache_bytes, sizing.cache_tokens
    report.max_model_len = sizing.capacity.max_model_len
    report.notes += option_notes(profile, sizing, steps.compilation)
    if steps.spec.stages:
        report.notes.append(f"The pipeline has {describe_stages(steps.spec, sizing)}.")
    return sizing.capacity, kinds


def _record_profile(profile: MemoryProfile, report: CheckReport) -> None:
    report.device, report.dtype, report.kv_cache_dtype = profile.device, profile.dtype, profile.cache_dtype
    report.free_memory_bytes, report.weight_bytes = profile.memory.free, profile.footprint.weights


def _at_full_depth(kinds: dict[str, int], findings: Findings) -> Findings:
    """Each kept layer's calls count for all the layers of its kind, so that the plan meets the real budget."""
    times = [max((kinds.get(name, 1) for name in call), default=1) for call in findings.calls]
    calls = tuple(call for call, count in zip(findings.calls, times, strict=True) for _ in range(count))
    return replace(findings, calls=calls)


def _shrink(spec: WorkerSpec) -> WorkerSpec:
    model, model_class = shrink(spec.model, spec.model_class, spec.stages, spec.options.tensor_parallel_size)
    return replace(spec, model=model, model_class=model_class, draft=spec.draft and _shrink(spec.draft))


@contextmanager
def _if_it_shrinks(report: CheckReport) -> Iterator[None]:
    """The real model has been laid out, so what is wrong with the shrunken one would not stop a start."""
    try:
        yield
    except ModelError as error:
        report.not_checked.append(f"The graphs, which need a shrunken model: {error}")
        report.graphs["mode"] = None


@contextmanager
def _shrunken(spec: WorkerSpec, capacity: Capacity) -> Iterator[StartupSteps]:
    scratch = with_scratch_cache(capacity, _SCRATCH_BLOCKS)
    length = min(capacity.max_model_len, scratch.num_blocks * capacity.block_size)
    with closing(_start_here(_shrink(spec))) as steps:
        size = sum(profile.footprint.weights for profile in steps.profile_memory())
        if size > _MOST_SHRUNKEN_BYTES:
            raise ModelError(f"It would still take {format_bytes(size)}.")
        steps.probe()
        steps.load(None, replace(scratch, max_model_len=length))
        yield steps


def _capture_shrunken(
    spec: WorkerSpec, capacity: Capacity, kinds: dict[str, int], report: CheckReport
) -> None:
    with _shrunken(spec, capacity) as steps:
        steps.capture(partial(_at_full_depth, kinds))
        report.graphs = merge_stage_reports(steps.workers.call("graph_report"))


def _plan_shrunken(
    planned: StartupSteps, capacity: Capacity, kinds: dict[str, int], report: CheckReport
) -> None:
    """Plan an absent device's graphs. Hazards are the same on any device, so this machine's CPU finds them."""
    with _shrunken(replace(planned.spec, backend=find_backend("cpu")), capacity) as steps:
        plan = steps.plan_for(planned.workers, partial(_at_full_depth, kinds))
    sizes, counts = (key.size for key in plan.graphs), report.graphs["steps"]
    report.graphs = graph_report(
        plan.mode, sizes, False, plan.hazards, plan.hazard_pieces, plan.fallbacks, counts
    )
