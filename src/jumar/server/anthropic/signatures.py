"""A thinking block's signature, which clients send back unread. It carries the thinking that they asked not to see."""

import base64

_PREFIX = "jumar."


def signature(omitted: str) -> str:
    return _PREFIX + base64.b64encode(omitted.encode()).decode()


def omitted_thinking(signed: str) -> str:
    """Nothing, if the signature is another server's."""
    try:
        return base64.b64decode(signed[len(_PREFIX) :]).decode() if signed.startswith(_PREFIX) else ""
    except ValueError:
        return ""
