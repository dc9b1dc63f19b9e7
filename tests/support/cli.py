"""Runs `jumar check` in this process, and scripts in a fresh one."""

import json
import subprocess
import sys

import torch
from torch import nn

from jumar.cli.main import parse
from jumar.models.qwen3 import Qwen3ForCausalLM

SHAPE = "benchmarks/shapes/qwen3-0.6b"


def check(capsys, *argv):
    command, args = parse(["check", *map(str, argv)])
    try:
        command.run(args)
    except SystemExit as exit:
        return exit.code, capsys.readouterr().out
    return 0, capsys.readouterr().out


def verdict(capsys, *argv):
    status, out = check(capsys, *argv, "--json")
    found = json.loads(out)
    assert status == bool(found["problems"])
    return found


class Counting(nn.Module):
    def forward(self, x):
        return x + 0 * torch.bincount(x.argmax(-1)).sum()


class HazardInOneLateLayer(Qwen3ForCausalLM):
    def build_mlp(self, index):
        return Counting() if index == 17 else super().build_mlp(index)


def modules_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
