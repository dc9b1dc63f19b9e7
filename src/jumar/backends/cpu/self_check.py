"""Chooses the build of the kernels: the fastest that solves a few small problems with known answers.

Builds are compiled by the user's compiler, and run on CPUs and hypervisors that we have never seen. Between
them, the problems use every primitive of csrc/simd and every storage type. Tile shapes and edges are left to
csrc/tests.
"""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jumar.backends.cpu import native
from jumar.backends.cpu.native import Kernels
from jumar.errors import ConfigError, EngineError
from jumar.logs import log

Array = NDArray[Any]

_FLOAT32, _FLOAT16, _BFLOAT16 = range(3)  # the kernels' storage codes
_ROWS, _COLUMNS, _DEPTH = 13, 45, 36  # more than one tile and more than one panel, in every build
_ROUNDING = 2.0**-24


def choose_build() -> str:
    """The best build that passes its self-check. One that the user names is never replaced."""
    builds = native.runnable_builds()
    if named := os.environ.get("JUMAR_CPU_ISA", "").lower():
        if named not in builds:
            raise ConfigError(
                f"JUMAR_CPU_ISA={named} cannot run on this CPU, or was not built. Choose from: {', '.join(builds)}."
            )
        builds = [named]
    return _first_correct(tuple(builds))


@cache
def _first_correct(builds: tuple[str, ...]) -> str:
    """Cached, so that a process checks once and warns once."""
    faults: list[str] = []
    for build in builds:
        try:
            wrong = first_failure(Kernels(build, 1))
        except EngineError as error:
            faults.append(f"The {build} kernels do not run: {error}")
            continue
        if not wrong:
            if faults:
                log.warning("%s Using the slower %s kernels.", " ".join(faults), build)
            return build
        faults.append(f"The {build} kernels failed their self-check, in {wrong}.")
    raise EngineError(f"{' '.join(faults)} Reinstall Jumar with another compiler, or change JUMAR_CPU_ISA.")


def first_failure(kernels: Kernels) -> str | None:
    """What this build computes wrongly, if anything."""
    return next((name for name, holds in _CHECKS.items() if not holds(kernels)), None)


def _integers(rows: int, columns: int, most: int) -> Array:
    """Scattered over -most to most. Each row starts at -most."""
    values = np.arange(1, rows + 1)[:, None] * np.arange(columns) * 7919 % (2 * most + 1) - most
    return values.astype(np.float32)


def _multiply(
    kernels: Kernels, name: str, x: Array, words: Array, storage: int, *rest: Array | float
) -> Array:
    depth, panel = words.shape[1], kernels.panel_width
    matrix = np.zeros((-(-_COLUMNS // panel), depth, panel), words.dtype)
    kernels.launch("pack_matrix", _COLUMNS, words, depth, matrix, storage, 0, depth)
    out = np.zeros((len(x), _COLUMNS), np.float32)
    kernels.launch(name, len(x), x, x.shape[1], 0, 1, 0, matrix, 0, _COLUMNS, x.shape[1], out, *rest)
    return out


def _exact_product(x: Array, weights: Array) -> Array:
    """The expected product, in integers, which also leaves numpy's BLAS threads asleep."""
    return x.astype(np.int64) @ weights.astype(np.int64).T


def _float_products(kernels: Kernels) -> bool:
    # Sums stay below 2**24, so none rounds. The inputs need more bits than a 16-bit type has.
    x, weights = _integers(_ROWS, _DEPTH, 3000), _integers(_COLUMNS, _DEPTH, 100)
    stored: dict[int, Array] = {
        _FLOAT32: weights,
        _FLOAT16: weights.astype(np.float16),
        _BFLOAT16: (weights.view(np.uint32) >> 16).astype(np.uint16),
    }
    expected = dict.fromkeys(stored, _exact_product(x, weights))
    if kernels.bfloat16_depths > 1:  # such products round their inputs to eight bits, with ties to even
        fractions, exponents = np.frexp(x)
        expected[_BFLOAT16] = _exact_product(np.ldexp(np.rint(fractions * 256), exponents - 8), weights)
    return all(
        np.array_equal(
            _multiply(kernels, "linear", x[:rows], words, storage, storage), expected[storage][:rows]
        )
        for storage, words in stored.items()
        for rows in (1, _ROWS)
    )


def _compressed_products(kernels: Kernels) -> bool:
    if kernels.bfloat16_depths == 1:
        return True
    depth, panel, size = 256, kernels.panel_width, np.zeros(1, np.int64)
    x, weights = _integers(_ROWS, depth, 100), _integers(_COLUMNS, depth, 250)  # a zero is an exception
    matrix = np.zeros((-(-_COLUMNS // panel), depth, panel), np.uint16)
    words = (weights.view(np.uint32) >> 16).astype(np.uint16)
    kernels.launch("pack_matrix", _COLUMNS, words, depth, matrix, _BFLOAT16, 0, depth)
    kernels.launch("compress_matrix", len(matrix), matrix, depth, size)
    out = np.zeros((_ROWS, _COLUMNS), np.float32)
    if size[0]:
        kernels.launch(
            "linear_compressed", _ROWS, x, depth, 0, 1, 0, matrix, 0, _COLUMNS, depth, out, size[0]
        )
    return np.array_equal(out, _exact_product(x, weights))


def _integer_product(kernels: Kernels, x: Array, weights: Array, levels: int, rotated: bool) -> Array:
    words = weights.view(f"u{kernels.int8_depths}")
    storage = _FLOAT16 if kernels.int8_depths == 2 else _FLOAT32
    scales = np.ones(_COLUMNS, np.float32)
    return _multiply(kernels, "linear_int8", x, words, storage, scales, 0, 0, 0, levels, rotated)


def _integer_products(kernels: Kernels) -> bool:
    weights = _integers(_COLUMNS, _DEPTH, 128).clip(max=127).astype(np.int8)
    for levels in (127, 3000):
        x = _integers(_ROWS, _DEPTH, levels)  # each row reaches `levels`, so quantizing changes nothing
        out = _integer_product(kernels, x, weights, levels, rotated=False)
        if not np.array_equal(out, _exact_product(x, weights)):
            return False
    return True


def _packed_products(kernels: Kernels) -> bool:
    depth, table = 128, np.arange(16) * 17 - 128
    x = _integers(_ROWS, depth, 32639)  # every row reaches the largest level, so no input rounds
    scales, ones = _integers(_COLUMNS, depth // 16, 5).astype(np.int8), np.ones((_COLUMNS, 1), np.float16)
    # As Q6_K and IQ4_XS, in the words of csrc/kernels/packing.h.
    for bits, zero, is_table in ((6, 32, False), (4, 0, True)):
        packing = np.array([bits, 16, depth, zero, 3, is_table, 0, *table], np.int64)
        codes, size = (_integers(_COLUMNS, depth, 99) % 2**bits).astype(np.uint8), np.zeros(1, np.int64)
        kernels.launch("packed_panel_bytes", 1, packing, depth, size)
        matrix = np.zeros((-(-_COLUMNS // kernels.panel_width), size[0]), np.uint8)
        planes = codes, depth, 0, depth, 8, 1, *(0,) * 6
        kernels.launch("pack_codes", _COLUMNS, packing, depth, matrix, 0, *planes, scales, 0, ones, 0)
        weights = (table[codes] if is_table else codes.astype(np.int64) - zero) * scales.repeat(16, 1)
        for rows in (1, _ROWS):
            out = np.zeros((rows, _COLUMNS), np.float32)
            inputs, outputs = (x, depth, 0, 1, 0, matrix, 0), (_COLUMNS, depth, out, _COLUMNS)
            kernels.launch("linear_packed", rows, *inputs, *outputs, packing, 0)
            bound = 16 * _ROUNDING * _exact_product(abs(x[:rows]), abs(weights))
            if not (abs(out - _exact_product(x[:rows], weights)) <= bound).all():
                return False
    return True


def _rotation(kernels: Kernels) -> bool:
    # Rows of integers that each reach 127 are rotated here, and the kernel must rotate them back.
    levels, signs = _integers(_ROWS, 256, 127), np.ones((1, 1))
    while len(signs) < 256:
        signs = np.block([[signs, signs], [signs, -signs]])
    rows = (_exact_product(levels, signs) / 16).astype(np.float32)
    found, scales = np.zeros(levels.shape, np.int8), np.zeros(_ROWS, np.float32)
    kernels.launch("quantize_rows", _ROWS, rows, 256, _FLOAT32, 256, True, found, scales)
    weights = _integers(_COLUMNS, 256, 127).astype(np.int8)
    out = _integer_product(kernels, rows, weights, 127, rotated=True)
    expected = (found, levels), (scales, np.ones(_ROWS)), (out, _exact_product(levels, weights))
    return all(np.array_equal(*pair) for pair in expected)


def _attention(kernels: Kernels) -> bool:
    # Values have 13 bits, so the cache must round them.
    queries, keys = _integers(_ROWS, _DEPTH, 3) / 8, _integers(_ROWS, _DEPTH, 4) / 8
    values = _integers(_ROWS, _DEPTH, 8191) / 8192
    scores = (queries[:, None].astype(np.float64) * keys).sum(-1)
    weights = np.tril(np.exp(scores))
    expected = (weights[..., None] * values.astype(np.float16)).sum(1) / weights.sum(1, keepdims=True)

    panel = kernels.panel_width
    slots = -(-_ROWS // panel) * panel
    cache = np.zeros(slots * (2 * _DEPTH + panel), np.float16)
    places, bounds = np.arange(_ROWS, dtype=np.int32), np.array([0, _ROWS], np.int32)
    rotated, out = np.zeros_like(queries), np.zeros_like(values)
    inputs, no_angles_or_norms = (queries, _DEPTH, keys, _DEPTH, values, _DEPTH), (0,) * 8
    one_block, one_head = (cache, _FLOAT16, slots), (1, 1, _DEPTH, _DEPTH)
    arguments = *inputs, *no_angles_or_norms, places, *one_block, *one_head, rotated
    kernels.launch("rotate_and_cache", _ROWS, *arguments)
    sequence = bounds, bounds[1:], 1, np.zeros(1, np.int32), 1
    softmax = 1.0, 0.0, 0, 0, 0, 1  # the scale; no soft cap, sinks or bias; causal
    all_rows = _ROWS, 0, 0  # are in the window, and are read
    kernels.launch("attention", _ROWS, rotated, *sequence, *one_block, *one_head, *softmax, *all_rows, out)
    # Scores are exact and values below 1. Above and below the division are a sum and an exponential.
    return bool((abs(out - expected) <= 2 * (_ROWS + 4) * _ROUNDING).all())


_CHECKS: dict[str, Callable[[Kernels], bool]] = {
    "float products": _float_products,
    "compressed products": _compressed_products,
    "integer products": _integer_products,
    "packed products": _packed_products,
    "the Hadamard rotation": _rotation,
    "attention": _attention,
}
