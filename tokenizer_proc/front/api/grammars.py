"""Routes that compile a grammar ahead of its use, and empty the grammar caches."""

from typing import Annotated

from aiohttp import web
from msgspec import Meta

from ....protocol.errors import RequestError
from ....protocol.grammars import CheckGrammar
from ....protocol.options import Constraint
from ....protocol.sequences import FlushCaches
from ..bodies import BodyReader, RawBody
from ..prepare.preparer import RequestPreparer
from ..transport import validation
from ..transport.http_server import HttpCall, Route
from .constraints import ConstraintFields, constraint_of


class CompileRequest(ConstraintFields, kw_only=True):
    samples: Annotated[list[str], Meta(max_length=4096)] = []


@BodyReader
def _read(raw: RawBody, preparer: RequestPreparer) -> tuple[Constraint, tuple[str, ...]]:
    body = validation.read(raw, CompileRequest)
    if (constraint := constraint_of(body)) is None:
        raise RequestError(
            "Give one of `json_schema`, `regex`, `choice`, `ebnf`, `structural_tag`."
        )
    preparer.check_constraint(constraint)
    return constraint, tuple(body.samples)


async def compile_grammar(call: HttpCall) -> web.Response:
    constraint, samples = await call.read(_read)
    checked = await call.service.engine.ask_any(
        CheckGrammar, each=True, constraint=constraint, samples=samples
    )
    shown = ("engine", "cached", "compile_seconds", "accepted")
    return call.json({name: getattr(checked, name) for name in shown})


async def flush_grammars(call: HttpCall) -> web.Response:
    await call.service.engine.ask_each(FlushCaches, prefixes=False, grammars=True)
    return call.json({"success": True})


ROUTES = [
    Route("POST", "/grammar/compile", compile_grammar, "Compile and try a grammar", CompileRequest),
    Route("POST", "/grammar/flush", flush_grammars, "Forget compiled and refused grammars"),
]
