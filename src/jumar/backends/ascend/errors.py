"""CANN's error codes, each as a cause and a remedy."""

import re
from dataclasses import replace

from jumar.graph_reports import CaptureFailure

_FEWER = "List fewer cudagraph_capture_sizes, or choose the mode FULL_DECODE_ONLY"
_UPDATE = (
    "Update the driver and firmware (HDK) together with CANN, to the versions in docs/ascend.md, or pass "
    "enforce_eager=True."
)
_RESTART = "Restart the engine, and run `jumar check --self-test` to find the operator."


def _refused(reason: str, remedy: str) -> CaptureFailure:
    return CaptureFailure(reason, remedy, uncapturable=True)


def _exhausted(reason: str, remedy: str) -> CaptureFailure:
    return CaptureFailure(reason, remedy, exhausted=True)


_UNSUPPORTED = CaptureFailure("the driver does not support a feature that CANN asked for", _UPDATE)
_OUT_OF_STREAMS = _exhausted(
    "the NPU ran out of streams", f"{_FEWER}; HDK 25.5.1 or newer holds more graphs."
)

_MEANINGS = {
    (107025,): CaptureFailure(
        "a stream that was forked under capture was not joined", "Join it before the module returns."
    ),
    (107027, 107028): _refused(
        "something waited for the NPU under capture, as reading a value on the host does",
        "Keep the value on the device, or pass enforce_eager=True.",
    ),
    (107030, 107041): _refused(
        "something made a call that capture forbids, most likely a blocking copy",
        "Make that tensor before capture, or pass enforce_eager=True.",
    ),
    (107031,): _refused("something used the default stream under capture", "Stay on the current stream."),
    (107033, 107034): CaptureFailure(
        "the driver lost track of an attention call that is updated for each step",
        "Choose the mode PIECEWISE, which needs no updates.",
    ),
    (107036, 107038): CaptureFailure(
        "a capture ended on another stream or thread than it began on",
        "Have the model restore any stream that it changes.",
    ),
    (207000,): _UNSUPPORTED,
    (207001, 207018): _exhausted(
        "the NPU ran out of memory", "Lower gpu_memory_utilization, or list fewer cudagraph_capture_sizes."
    ),
    (207005,): replace(
        _OUT_OF_STREAMS, reason="the NPU ran out of a resource, which under capture is streams and not memory"
    ),
    (207008,): _OUT_OF_STREAMS,
    (207007, 207009): _exhausted("the NPU ran out of events or notify objects", f"{_FEWER}."),
    (507903,): CaptureFailure(
        "an earlier error invalidated the capture", "Look for the first error in the log under ~/ascend/log."
    ),
    (507011,): CaptureFailure("a graph failed as it ran", "Pass enforce_eager=True to find the operator."),
    (507014, 507034, 507017): CaptureFailure("a kernel on the NPU timed out", _RESTART),
    (507015, 507035, 507018): CaptureFailure(
        "a kernel on the NPU faulted, perhaps in an earlier call", _RESTART
    ),
    (507057,): CaptureFailure("another rank seems to have failed", "Read the other ranks' errors."),
    (161002, 561002): CaptureFailure(
        "an operator rejected its arguments",
        "Check the versions in docs/ascend.md, and report it with the output of `jumar check --self-test`.",
    ),
}
CODES = {code: meaning for codes, meaning in _MEANINGS.items() for code in codes}

_PHRASES = {
    # torch_npu only prints 207000 and carries on, so what is raised is its next assertion.
    "ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE": replace(
        _UNSUPPORTED,
        reason="the driver did not begin the capture, as when it lacks the feature (code 207000)",
    ),
    "Cannot run aclop operators": _refused("an operator has no kernel that can be captured", _UPDATE),
    "TASK_QUEUE_ENABLE": CaptureFailure("torch_npu cannot capture with TASK_QUEUE_ENABLE=2", "Set it to 1."),
    "pin_memory_expandable_segments": CaptureFailure(
        "torch_npu cannot capture with pin_memory_expandable_segments",
        "Take it out of PYTORCH_NPU_ALLOC_CONF.",
    ),
    "NPU out of memory": CODES[207001],
    "nnal package": CaptureFailure(
        "the ATB operators did not load",
        "Install the NNAL package that matches CANN, and source its set_env.sh.",
    ),
}


def _meaning(text: str) -> CaptureFailure | None:
    # The failing call's own code comes first. Others in the text may be left from earlier calls.
    for code in re.findall(r"error code(?: is|:)? *(\d+)", text):
        if int(code) in CODES:
            return CODES[int(code)]
    return next((known for phrase, known in _PHRASES.items() if phrase.lower() in text.lower()), None)


def diagnose(error: BaseException) -> CaptureFailure | None:
    """The cause and the remedy of a device's error, with its own words after the cause. None for any other."""
    meaning = _meaning(str(error))
    if meaning is None:
        return None
    original = " ".join(str(error).split())
    return replace(meaning, reason=f"{meaning.reason} [{type(error).__name__}: {original}]")


def is_out_of_memory(error: BaseException) -> bool:
    return _meaning(str(error)) is CODES[207001]
