"""The Ascend back end: torch_npu's fused operators, and ACL graphs."""

import sys
from functools import cache
from importlib.util import find_spec

from jumar.logs import log

VISIBILITY_VARIABLE = "ASCEND_RT_VISIBLE_DEVICES"
DRIVER_HINT = "/dev/davinci_manager", VISIBILITY_VARIABLE
PLANNABLE = {
    "ascend-a2": "jumar.backends.ascend.chips:PlannedA2",
    "ascend-a3": "jumar.backends.ascend.chips:PlannedA3",
    "ascend-310p": "jumar.backends.ascend.chips:Planned310P",
}


def plugin() -> str | None:
    installed = "torch_npu" in sys.modules or find_spec("torch_npu")
    return "jumar.backends.ascend.backend:AscendBackend" if installed and _sees_a_device() else None


@cache
def _sees_a_device() -> bool:
    try:
        import torch_npu
    except Exception as error:
        log.warning(
            "torch_npu is installed but does not load, so no NPU is used: %s. Source CANN's set_env.sh, and "
            "match the versions in docs/ascend.md.",
            str(error).rstrip("."),
        )
        return False
    if not torch_npu.npu.device_count():  # which, unlike most of torch.npu, does not open a device
        log.warning(
            "torch_npu sees no NPU. Check `npu-smi info`, and that ASCEND_RT_VISIBLE_DEVICES, if set, lists "
            "devices in ascending order."
        )
        return False
    return True
