"""The OpenAPI document, made from the table of operations."""

import inspect
from collections import defaultdict
from importlib.metadata import version
from typing import Any, NotRequired, TypedDict

import msgspec

from sdstream.protocol.errors import ERRORS
from sdstream.protocol.limits import MAX_ID_LENGTH, MAX_MODEL_NAME
from sdstream.protocol.operations import OPERATIONS, VARIANTS, all_fields
from sdstream.protocol.request import Form

KEY_HEADER = "Idempotency-Key"

_ABOUT = f"""\
A classifier that keeps learning while it serves. Each operation is a POST of a JSON object.

A write is on disk when it is answered, and one that gets an error has changed nothing. Give each
write its own `{KEY_HEADER}`. If no answer comes, or the status is 429 or 503, send the same
request again with the same key: it is applied once, also across restarts of the daemon."""
_KEY = (
    "Names a write. For 24 hours, a repeat to the same path gets the first result and is not "
    "applied again; another body gets 409. The steps of a file transfer all give one key."
)


class Problem(TypedDict):
    """`prediction` is the answer to a prediction whose id could not be stored."""

    code: str
    message: str
    prediction: NotRequired[dict[str, Any]]


class Failure(TypedDict):
    error: Problem


class Health(TypedDict):
    status: str


def document() -> dict[str, Any]:
    forms = {op: [form, *VARIANTS.get(op, ())[1:]] for op, form in OPERATIONS.items()}
    types = [Failure, Health]
    for op, variants in forms.items():
        types += [_request_type(op, variants), variants[0].kind.result]
    (failure, health, *schemas), components = msgspec.json.schema_components(
        types, ref_template="#/components/schemas/{name}"
    )
    errors = _errors(failure)
    paths = {
        f"/v1/models/{{model}}/{op}": {"post": _operation(op, variants, request, result, errors)}
        for (op, variants), request, result in zip(
            forms.items(), schemas[::2], schemas[1::2], strict=True
        )
    }
    paths |= {
        "/healthz": _open("healthz", "Say that the daemon is alive.", {"200": health}),
        "/readyz": _open(
            "readyz", "Say whether it has recovered and serves.", {"200": health, "503": health}
        ),
        "/openapi.json": _open("openapi", "Return this document.", {"200": {"type": "object"}}),
    }
    model = {"type": "string", "minLength": 1, "maxLength": MAX_MODEL_NAME, "default": "default"}
    key = {"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}
    return {
        "openapi": "3.1.0",
        "info": {"title": "sdstream", "version": version("sdstream"), "description": _ABOUT},
        "security": [{"token": []}],
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": errors,
            "parameters": {
                "model": {"name": "model", "in": "path", "required": True, "schema": model},
                "key": {"name": KEY_HEADER, "in": "header", "description": _KEY, "schema": key},
            },
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
    }


def _request_type(op: str, forms: list[Form]) -> Any:
    required = forms[0].required
    fields: list[Any] = [
        (name, wire.json) if name in required else (name, wire.json | None, msgspec.UNSET)
        for name, wire in all_fields(op).items()
    ]
    name = f"{op.title().replace('_', '')}Request"
    return msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True)


def _operation(op: str, forms: list[Form], request: Any, result: Any, errors: Any) -> Any:
    texts = [inspect.cleandoc(form.kind.__doc__ or "") for form in forms]
    texts += [f"`{name}` is {value} by default." for name, value in _defaults(forms[0]).items()]
    texts += ["This is a write, so it needs a read-write token."] * forms[0].kind.writes
    takes_key = forms[-1].kind.writes or forms[0].kind.transfer
    return {
        "operationId": op,
        "summary": texts[0].partition(". ")[0].rstrip("."),
        "description": " ".join(texts),
        "parameters": [_ref("parameters", name) for name in ["model", *["key"] * takes_key]],
        "requestBody": {"required": bool(forms[0].required), "content": _json(request)},
        "responses": {"200": {"description": "The result.", "content": _json(result)}}
        | {status: _ref("responses", status) for status in errors},
    }


def _defaults(form: Form) -> dict[str, str]:
    given = {name: value for name, value in form.defaults.items() if value is not None}
    return {name: msgspec.json.encode(value).decode() for name, value in given.items()}


def _errors(schema: Any) -> dict[str, Any]:
    by_status = defaultdict(list)
    for code, error in ERRORS.items():
        meaning = "A fault in the daemon." if code == "internal" else error.__doc__
        by_status[str(error.status)].append(f"- `{code}`: {meaning}")
    return {
        status: {"description": "\n".join(lines), "content": _json(schema)}
        for status, lines in sorted(by_status.items())
    }


def _open(name: str, summary: str, schemas: dict[str, Any]) -> Any:
    responses = {
        status: {"description": "Yes." if status == "200" else "No.", "content": _json(schema)}
        for status, schema in schemas.items()
    }
    return {
        "get": {"operationId": name, "summary": summary, "security": [], "responses": responses}
    }


def _ref(section: str, name: str) -> Any:
    return {"$ref": f"#/components/{section}/{name}"}


def _json(schema: Any) -> Any:
    return {"application/json": {"schema": schema}}
