"""The real torch-npu wheel, read as an archive. Without CANN it cannot be imported, so it is never installed."""

import ast
import re
import subprocess
import sys
import zipfile
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

# The wheel's numbers for the dtypes that torch lacks.
_OWN_DTYPES = {
    "int4": 285,
    "hifloat8": 290,
    "float8_e5m2": 291,
    "float8_e4m3fn": 292,
    "float8_e8m0fnu": 293,
    "float4_e2m1fn_x2": 296,
    "float4_e1m2fn_x2": 297,
}


class Wheel:
    def __init__(self, version, folder):
        """Any one build will do, as none of its machine code runs."""
        self.version = version
        build = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux_2_28_x86_64"]
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        subprocess.run([*pip, *build, f"torch-npu=={version}"], check=True)
        (self._path,) = folder.glob("*.whl")

    def read(self, name):
        with zipfile.ZipFile(self._path) as archive:
            return archive.read(f"torch_npu/{name}")

    @cached_property
    def schemas(self):
        """By name and overload."""
        listed = re.findall(
            r"func: (.*)", self.read("csrc/aten/npu_native_functions_by_codegen.yaml").decode()
        )
        return {text.partition("(")[0]: text for text in [*map(_as_registered, listed), *self._atb_schemas()]}

    def _atb_schemas(self):
        """No file lists them, but a C++ header has most, and some builds' library has them whole."""
        whole = re.findall(rb"(?<=\0)_npu_\w+\(Tensor[ -~]* -> [ -~]*", self.read("lib/libop_plugin_atb.so"))
        header = self.read("include/third_party/op-plugin/op_plugin/include/AtbOpsInterface.h").decode()
        declared = re.findall(r"(void|at::Tensor) (_npu_\w+)\((.*)\);", header)
        return [*(_from_cpp(*found) for found in declared), *map(bytes.decode, whole)]

    def meta_functions(self, soc_version, cann="9.1.0"):
        """The functions that give each operator's shapes and dtypes, without registering them with torch."""
        found = {}

        def impl(library, name, *_):
            return lambda function: found.setdefault(name, function)

        def is_at_least(version, module="CANN"):
            return [*map(int, re.findall(r"\d+", cann))] >= [*map(int, re.findall(r"\d+", version))]

        package = SimpleNamespace(**_OWN_DTYPES, uint8=torch.uint8)
        package.npu = SimpleNamespace(utils=SimpleNamespace(_is_gte_cann_version=is_at_least))
        names = {"torch_npu": package, "impl": impl, "Library": MagicMock(), "ErrCode": MagicMock()}
        names |= {"ops_error": lambda code: "", "get_soc_version": lambda: soc_version}
        names["get_cann_version"] = lambda module="CANN": cann
        module = ast.parse(self.read("op_plugin/meta/_meta_registrations.py"))
        module.body = [node for node in module.body if not _needs_the_package(node)]
        exec(compile(module, "_meta_registrations.py", "exec"), names)
        attend = found["npu_fused_infer_attention_score"]  # its out-variant has none, and takes the same
        found["npu_fused_infer_attention_score.out"] = lambda *args, out, workspace=None, **kwargs: (
            attend(*args, **kwargs)[0],
            out[1],
        )
        return found

    def definitions(self, *files):
        """The files' functions and classes, and their methods as "Class.method"."""
        found = {}
        for node in (node for file in files for node in ast.parse(self.read(file)).body):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                found[node.name] = node
            if isinstance(node, ast.ClassDef):
                found |= {f"{node.name}.{m.name}": m for m in node.body if isinstance(m, ast.FunctionDef)}
        return found


def _as_registered(schema):
    """The file names each of an out-variant's several results, but they are registered as one list."""
    if not re.search(r"\.out\(.*Tensor\(b!\) \w+\) ->", schema):
        return schema
    parameters, results = schema.split(" -> ")
    parameters = parameters[: parameters.index("Tensor(a!)")]
    return f"{parameters}Tensor(a!)[] out) -> {re.sub(r'[(][a-z]![)]', '', results)}"


def _from_cpp(result, name, parameters):
    """An optional tensor is registered as a keyword, which C++ cannot say."""
    for cpp, schema in [
        (" *& *", "&"),
        ("const c10::optional<at::Tensor>&(\\w+)", r"*, Tensor? \1=None"),
        ("const at::Tensor&", "Tensor "),
        ("at::Tensor&", "Tensor(a!) "),
        ("(const )?int64_t", "int"),
        ("(const )?double", "float"),
    ]:
        parameters = re.sub(cpp, schema, parameters)
    return f"{name}({parameters}) -> {'()' if result == 'void' else 'Tensor'}"


def _needs_the_package(node):
    if isinstance(node, ast.Import | ast.ImportFrom):
        return bool(re.search(r"torch_npu|torch\.library|torch\.fx", ast.unparse(node)))
    return isinstance(node, ast.Expr)  # calls that register something
