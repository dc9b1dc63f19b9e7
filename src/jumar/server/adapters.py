"""POST /v1/load_lora_adapter and /v1/unload_lora_adapter, which exist only if the operator allows them."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from jumar.config.declarations import brief
from jumar.errors import ModelError, RequestError
from jumar.logs import log
from jumar.server.bodies import StrictRoute
from jumar.server.errors import ApiError
from jumar.server.schemas import Body
from jumar.server.served import NamedAdapter, Served

router = APIRouter(route_class=StrictRoute)


class UnloadBody(Body):
    route = "/v1/unload_lora_adapter"

    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_int_id: int | None = None


class LoadBody(UnloadBody):
    route = "/v1/load_lora_adapter"

    lora_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
    load_inplace: bool = False


@router.post(LoadBody.route, response_class=PlainTextResponse)
async def load_adapter(body: LoadBody, served: Served) -> Response:
    """Offers an adapter under a name. Requests that have begun keep the weights that they began with."""
    name = body.lora_name

    def check_name() -> None:
        if name in served.names:
            raise RequestError(f"{brief(name)} is the base model's name; choose another", "lora_name")
        if name in served.adapters and not body.load_inplace:
            raise RequestError(
                f"{brief(name)} is loaded already; set load_inplace to replace it", "lora_name"
            )

    check_name()
    try:
        adapter = await asyncio.to_thread(served.inputs.require_adapters().read, body.lora_path)
    except ModelError as error:
        raise RequestError(str(error), "lora_path") from None
    check_name()  # another request may have taken it meanwhile
    served.adapters[name] = NamedAdapter(body.lora_path, adapter)
    log.info("loaded the adapter %a from %a", name, body.lora_path)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@router.post(UnloadBody.route, response_class=PlainTextResponse)
async def unload_adapter(body: UnloadBody, served: Served) -> Response:
    """Withdraws a name. Requests that have begun finish."""
    if not served.adapters.pop(name := body.lora_name, None):
        raise ApiError(
            404, f"There is no adapter {brief(name)}; see /v1/models.", "lora_name", "model_not_found"
        )
    log.info("unloaded the adapter %a", name)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")
