"""One stage's process: python -m gpu.stages NAME ROWS_FILE SETTINGS_JSON"""

import json
import pkgutil
import sys
from collections.abc import Iterator

from gpu.report import Row
from gpu.workload import Workload
from jumar import JumarError


def device(workload: Workload) -> Iterator[Row]:
    import torch

    import jumar
    from jumar.ops.backend import find_backend

    backend = find_backend(workload.device)
    versions = f"torch {torch.__version__}, Jumar {jumar.__version__} from {jumar.__file__}"
    yield Row("device", "ok", f"{backend().describe()}, {backend.fingerprint()}, {versions}")


def operators(workload: Workload) -> Iterator[Row]:
    from jumar.cli.self_test.supervisor import self_test

    for result in self_test(workload.device, "auto").results:
        yield Row(f"self-test: {result.name}", "ok" if result.passed else "FAILED", result.detail)


def qwen3_5(workload: Workload) -> Iterator[Row]:
    from gpu import answers, speed

    yield from speed.qwen3_5(workload)
    yield answers.qwen3_5(workload)


# By name, as a stage whose start is timed must not import what the others need.
_STAGES = {
    "device": f"{__name__}:device",
    "operators": f"{__name__}:operators",
    "answers": "gpu.answers:check",
    "collectives": "gpu.collectives:check",
    "attention": "gpu.attention:compare",
    "graphs": "gpu.speed:with_graphs",
    "eager": "gpu.speed:eager",
    "transformers": "gpu.speed:with_transformers",
    "int4": "gpu.speed:int4",
    "w8a8": "gpu.speed:large_w8a8",
    "qwen3.5": f"{__name__}:qwen3_5",
}


def main(name: str, path: str, settings: str) -> None:
    with open(path, "a") as file:
        try:
            for row in pkgutil.resolve_name(_STAGES[name])(Workload(**json.loads(settings))):
                print(json.dumps(row), file=file, flush=True)
        except JumarError as error:
            print(json.dumps(Row(name, "FAILED", str(error))), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
