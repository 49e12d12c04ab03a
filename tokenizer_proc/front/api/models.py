"""Routes that describe the served model, in OpenAI's shape and in SGLang's."""

import time
from typing import Any

from aiohttp import web

from ..service import Service
from ..transport.http_server import HttpCall, Route

_STARTED = int(time.time())


async def list_models(call: HttpCall) -> web.Response:
    service = call.service
    names = [*service.settings.model_names, *service.engine.adapters.by_name]
    return call.json({"object": "list", "data": [_model_card(service, name) for name in names]})


async def retrieve_model(call: HttpCall) -> web.Response:
    return call.json(_model_card(call.service, call.request.match_info["id"]))


def _model_card(service: Service, name: str) -> dict[str, Any]:
    adapter = service.engine.adapters.by_name.get(service.preparer.model_names.adapter_of(name))
    return {
        "id": name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "stretto",
        "root": adapter.path if adapter else service.settings.model,
        "parent": adapter and service.model_name,
        "max_model_len": service.settings.max_model_len,
    }


async def model_info(call: HttpCall) -> web.Response:
    service = call.service
    return call.json(
        {
            "model_path": service.settings.model,
            "tokenizer_path": service.settings.model,
            "served_model_name": service.model_name,
            "weight_version": service.engine.directory.weights.version,
            "is_generation": service.model.pooling is None,
            "has_image_understanding": service.model.vision is not None,
            "preferred_sampling_params": service.model.generation_defaults,
            "model_type": service.model.model_type,
            "architectures": [service.model.architecture],
        }
    )


ROUTES = [
    Route("GET", "/v1/models", list_models, "List the served model and its adapters"),
    Route("GET", "/v1/models/{id:.+}", retrieve_model, "Describe the served model"),
    Route("GET", "/model_info", model_info, "Describe the model as SGLang does"),
    Route("GET", "/get_model_info", model_info, "Describe the model as SGLang did"),
]
