"""The Optuna dashboard, with our own routes in place of those that lose data or mislead."""

import csv
import functools
import gzip
import hashlib
import io
from collections.abc import Callable
from typing import Any

import bottle
import optuna_dashboard
from optuna.exceptions import DuplicatedStudyError
from optuna_dashboard._serializer import serialize_frozen_study

from tunequeue.errors import PoolError, TunequeueError
from tunequeue.optuna_ext.storage import JournalsStorage
from tunequeue.util.text import spreadsheet_cell

Route = Callable[..., Any]


def script_route(script: str) -> Route:
    """Serves a large script compressed, and only once to each browser."""
    body = script.encode()
    headers = {"Content-Type": "text/javascript; charset=utf-8", "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
    headers["ETag"] = f'W/"{hashlib.sha256(body).hexdigest()[:16]}"'
    compressed = functools.cache(lambda: gzip.compress(body, 3))

    def serve() -> bottle.HTTPResponse:
        if bottle.request.get_header("If-None-Match") == headers["ETag"]:
            return bottle.HTTPResponse(status=304, headers=headers)
        if "gzip" in bottle.request.get_header("Accept-Encoding", ""):
            return bottle.HTTPResponse(compressed(), headers=headers | {"Content-Encoding": "gzip"})
        return bottle.HTTPResponse(body, headers=headers)

    return serve


def optuna_pages(storage: JournalsStorage, script: str) -> bottle.Bottle:
    app = optuna_dashboard.wsgi(storage)
    stock_csv = next(route.callback for route in app.routes if route.rule.startswith("/csv/"))

    def rename(study_id: int) -> object:
        sent = bottle.request.json
        storage.rename_study(study_id, sent.get("study_name", "") if isinstance(sent, dict) else "")
        bottle.response.status = 201
        return serialize_frozen_study({study._study_id: study for study in storage.get_all_studies()}[study_id])

    def delete(study_id: int) -> object:
        storage.delete_study(study_id)
        bottle.response.status = 204
        return {}

    def download_csv(study_id: int) -> object:
        table = stock_csv(study_id)
        return _without_formulas(table) if isinstance(table, str) else table

    app.post("/api/studies/<study_id:int>/rename", callback=rename, apply=[_giving_reasons])
    app.delete("/api/studies/<study_id:int>", callback=delete, apply=[_giving_reasons])
    app.get("/csv/<study_id:int>", callback=download_csv)
    app.get("/static/bundle.js", callback=script_route(script))
    app.add_hook("after_request", _answer_pages_with_a_body)
    return app


def _giving_reasons(route: Route) -> Route:
    """Errors in the form that the dashboard's page shows."""

    def answer(**arguments: object) -> object:
        try:
            return route(**arguments)
        except KeyError as error:
            bottle.response.status, reason = 404, error.args[0]
        except (TunequeueError, DuplicatedStudyError) as error:
            bottle.response.status, reason = 503 if isinstance(error, PoolError) else 400, error
        return {"reason": str(reason)}

    return answer


def _answer_pages_with_a_body() -> None:
    """The page parses every answer as JSON, and takes the empty one of a 204 for a failure. Scripts send no Origin."""
    if bottle.response.status_code == 204 and bottle.request.get_header("Origin"):
        bottle.response.status = 200


def _without_formulas(table: str) -> str:
    csv.field_size_limit(max(csv.field_size_limit(), len(table)))
    safe = io.StringIO()
    csv.writer(safe).writerows(map(_cell, row) for row in csv.reader(io.StringIO(table, newline="")))
    return safe.getvalue()


def _cell(text: str) -> object:
    try:
        float(text)
    except ValueError:
        return spreadsheet_cell(text, keep="\n")
    return text  # a number, perhaps a negative one
