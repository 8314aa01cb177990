"""Errors as RFC 9457 problem documents."""

import json
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from agentsvc.errors import Conflict, Forbidden, NotFound, Stale, StoreError
from agentsvc.reports import Report
from agentsvc.store.records import Event
from agentsvc_drivers.errors import DeviceError
from agentsvc_policies import documents
from agentsvc_policies.errors import InputError, Problem

MEDIA_TYPE = "application/problem+json"
_STATUSES = {Forbidden: 403, NotFound: 404, Conflict: 409, Stale: 412, DeviceError: 502, StoreError: 503}


class FieldError(Report):
    field: str
    line: int | None
    cause: str


class ProblemDocument(Report):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[FieldError]


def described(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For a route's entry in the OpenAPI spec."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDocument"}}}
    return {status: {"description": HTTPStatus(status).phrase, "content": content} for status in statuses}


def install(app: FastAPI) -> None:
    for kind in (HTTPException, RequestValidationError, InputError, Exception, *_STATUSES):
        app.add_exception_handler(kind, respond)


async def respond(request: Request, error: Exception) -> Response:
    response, service = _explain(error), request.app.state.service
    service.monitor.problems.labels(response.status_code).inc()
    if isinstance(error, Forbidden):
        detail = {"request": f"{request.method} {request.scope['path'][:300]}", "cause": str(error)}
        service.journal.note(Event("denied", request.scope["sender"].name, detail=detail))
    return response


def _explain(error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = InputError(*(Problem(documents.cause(e), tuple(e["loc"][1:])) for e in error.errors()))
    if isinstance(error, InputError):
        return _document(422, str(error), error.problems)
    if isinstance(error, HTTPException):
        return _document(error.status_code, error.detail, headers=error.headers)
    status = next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)
    return _document(status, "internal error; see the service's log" if status == 500 else str(error))


def _document(
    status: int, detail: str, problems: Sequence[Problem] = (), headers: Mapping[str, str] | None = None
) -> Response:
    errors = [FieldError(field=p.field, line=p.line, cause=p.cause) for p in problems]
    body = ProblemDocument(title=HTTPStatus(status).phrase, status=status, detail=detail, errors=errors)
    return Response(json.dumps(body.model_dump()), status, headers, MEDIA_TYPE)
