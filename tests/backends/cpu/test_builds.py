"""No build ships unrun: those that this CPU lacks run under emulation. csrc/tests has the C++ side."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from jumar.backends.cpu import native, self_check

pytestmark = pytest.mark.heavy
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"),
    reason="the emulators are set up for x86-64 Linux",
)

ROOT = Path(__file__).parents[3]
ARM_COMPILER = "aarch64-linux-gnu-g++"
CONFIGURATIONS = {
    "native": [],
    "arm": [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={ARM_COMPILER}",
    ],
    "sanitized": ["-DJUMAR_SANITIZE=ON"],
}

# The operator suite, on one library that is not the installed one.
OPERATOR_SUITE = """
import sys, pytest
from jumar.backends.cpu import native
native.runnable_builds = lambda: ["given"]
native.library_path = lambda build: sys.argv[1]
sys.exit(pytest.main(["-q", "-x", "--capture=sys", "-p", "no:cacheprovider", "-k", "not triton", "tests/ops"]))
"""


def run(*command, **environment):
    result = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout.split()


def require(program_or_file, package):
    if not (shutil.which(program_or_file) or Path(program_or_file).exists()):
        pytest.fail(f"{program_or_file} is missing: apt-get install {package}", pytrace=False)


@cache
def configure(configuration):
    """The folder lasts, so that a later run compiles only what has changed."""
    require("cmake", "cmake")
    if configuration == "arm":
        require(ARM_COMPILER, "g++-aarch64-linux-gnu")
    folder = ROOT / "build" / f"tests-{configuration}"
    run(
        "cmake",
        "-B",
        folder,
        "-DCMAKE_BUILD_TYPE=Release",
        "-DJUMAR_TESTS=ON",
        *CONFIGURATIONS[configuration],
    )
    return folder


def make(target, configuration):
    folder = configure(configuration)
    run("cmake", "--build", folder, "--parallel", "2", "--target", target)
    return folder


def library(build, configuration="native"):
    return make(f"jumar_{build}", configuration) / f"libjumar_{build}.so"


def kernels_of(build):
    """The names of its kernels. `build` may be a library's path."""
    sources = (source.read_text() for source in (ROOT / "csrc/kernels").glob("*.cpp"))
    own = [
        text for text in sources if "bf16" in Path(build).name or "#ifdef JUMAR_BFLOAT16_PRODUCTS" not in text
    ]
    return set(re.findall(r"^(?:FUSING_)?KERNEL\((\w+)\)", "".join(own), re.MULTILINE))


def driver(configuration="native"):
    return make("check_kernels", configuration) / "check_kernels"


def arm_driver(cpu):
    require("qemu-aarch64", "qemu-user")
    return "qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", cpu, driver("arm")


@pytest.fixture(params=["avx512bf16", "avx512", "avxvnni"])
def emulated_x86(request):
    if "avx2" not in native.runnable_builds():
        pytest.skip("the emulation is built on AVX2")
    require("/usr/include/simde", "libsimde-dev")
    return library(f"{request.param}_emulated")


@pytest.mark.parametrize("build", native.runnable_builds())
def test_every_kernel_natively(build):
    assert set(run(driver(), native.library_path(build))) == kernels_of(build)


def test_every_kernel_on_emulated_x86(emulated_x86):
    assert set(run(driver(), emulated_x86)) == kernels_of(emulated_x86)


def test_the_operator_suite_on_emulated_x86(emulated_x86):
    run(sys.executable, "-c", OPERATOR_SUITE, emulated_x86)


@on_x86_linux
@pytest.mark.parametrize(("build", "cpu"), [("neon", "neoverse-n1"), ("portable", "cortex-a53")])
def test_every_kernel_on_emulated_arm(build, cpu):
    assert set(run(*arm_driver(cpu), library(build, "arm"))) == kernels_of(build)


@on_x86_linux
@pytest.mark.parametrize(
    ("cpu", "builds"), [("neoverse-n1", ["neon", "portable"]), ("cortex-a72", ["portable"])]
)
def test_what_an_arm_cpu_can_run(cpu, builds):
    assert run(*arm_driver(cpu), library("portable", "arm"), *native.BUILDS) == builds


@on_x86_linux
@pytest.mark.parametrize(
    ("cpu", "builds"),
    [
        ("Haswell", ["avx2", "portable"]),
        ("Haswell,-f16c", ["portable"]),
        ("Haswell,-fma", ["portable"]),
        ("Haswell,-xsave", ["portable"]),  # as when the operating system does not save wide registers
        ("Nehalem", ["portable"]),
    ],
)
def test_what_an_x86_cpu_can_run(cpu, builds):
    require("qemu-x86_64", "qemu-user")
    assert (
        run("qemu-x86_64", "-cpu", cpu, driver(), native.library_path("portable"), *native.BUILDS) == builds
    )


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        ("none", None),
        ("mul_add", "float products"),
        ("load_half", "float products"),
        ("mul_add_factors", "integer products"),
        ("store_half", "attention"),
    ],
)
def test_both_checks_notice_a_faulty_build(monkeypatch, caplog, fault, symptom):
    paths = {"wrong": library("wrong"), "portable": native.library_path("portable")}
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.delenv("JUMAR_CPU_ISA", raising=False)
    monkeypatch.setattr(native, "runnable_builds", lambda: list(paths))
    monkeypatch.setattr(native, "library_path", paths.get)
    for module, cached in ((native, "_load"), (self_check, "_first_correct")):
        monkeypatch.setattr(module, cached, cache(getattr(module, cached).__wrapped__))
    assert self_check.choose_build() == ("portable" if symptom else "wrong")
    assert len(caplog.messages) == bool(symptom)
    if symptom:
        assert symptom in caplog.text
        with pytest.raises(AssertionError, match="is not within"):
            run(driver(), paths["wrong"])


@pytest.fixture
def sanitized():
    """The best build, and the environment in which a program without sanitizers can load it."""
    if sys.platform != "linux":
        pytest.skip("the sanitizer is preloaded in Linux's way")
    # The sanitizer looks for the C++ library's exceptions as it starts, and Python does not link them.
    runtimes = [run("c++", f"-print-file-name={name}")[0] for name in ("libasan.so", "libstdc++.so")]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
    }
    return library(native.runnable_builds()[0], "sanitized"), environment


def test_every_kernel_under_sanitizers(sanitized):
    """Here weights and caches are on the heap, where overruns show. Python maps its own."""
    path, environment = sanitized
    assert set(run(driver(), path, **environment)) == kernels_of(path)


def test_the_operator_suite_under_sanitizers(sanitized):
    path, environment = sanitized
    run(sys.executable, "-c", OPERATOR_SUITE, path, **environment)
