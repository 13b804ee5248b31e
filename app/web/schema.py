"""Builds the OpenAPI schema."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from sendbook.ledger.domain.notification import Notification
from sendbook.web.problems import PROBLEM_MEDIA_TYPE, Problem
from sendbook.web.routes.sending import PartlyRecorded

_REF_TEMPLATE = "#/components/schemas/{model}"


def build_openapi_schema(app: FastAPI) -> dict[str, Any]:
    """Return FastAPI's schema for `app`, with bearer authentication, and with problems as the error responses."""
    document = get_openapi(title=app.title, version=app.version, summary=app.summary, routes=app.routes)
    components = document["components"]
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer", "description": "An API key."}}
    # No endpoint signature mentions these models, so FastAPI omits them.
    _, extra_schemas = models_json_schema(
        [(model, "validation") for model in (Notification, Problem, PartlyRecorded)], ref_template=_REF_TEMPLATE
    )
    schemas = components["schemas"] = extra_schemas["$defs"] | components["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    # The only required field is `key`, which the Idempotency-Key header can supply.
    del schemas["Notification"]["required"]
    for operations in document["paths"].values():
        for operation in operations.values():
            responses = operation["responses"]
            responses.pop("422", None)
            responses["4XX"] = _describe_problem_response("The request was rejected.", "Problem")
            responses["5XX"] = _describe_problem_response(
                "The request failed. After a 503, wait for Retry-After and repeat the request.", "Problem"
            )
    document["paths"]["/v1/notifications"]["post"]["responses"]["422"] = _describe_problem_response(
        "The notification, or part of the batch, was rejected.", "PartlyRecorded", "Problem"
    )
    return document


def _describe_problem_response(description: str, *model_names: str) -> dict[str, Any]:
    references = [{"$ref": _REF_TEMPLATE.format(model=name)} for name in model_names]
    schema = {"anyOf": references} if len(references) > 1 else references[0]
    return {"description": description, "content": {PROBLEM_MEDIA_TYPE: {"schema": schema}}}
