"""`specjax serve`."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Annotated

from specjax.cli.flags import Loading, Reuse, parse
from specjax.drafters.options import Drafting
from specjax.errors import SpecjaxError
from specjax.evaluation.engines import open_engine
from specjax.serving.options import DEFAULT_MAX_NEW_TOKENS, DEFAULT_TARGET
from specjax.settings import named, ranges, real, whole
from specjax.sharding.hosts import spans_processes

KEY_VARIABLE = "SPECJAX_API_KEY"
_MAX_NEW_TOKENS = 4096  # Clients seldom set a limit, and a model may think at length.


@dataclasses.dataclass
class Flags:
    pass


@dataclasses.dataclass(frozen=True)
class Serving:
    """Where to listen, and how much to take."""

    host: Annotated[str, named("HOST")] = "127.0.0.1"
    """The address to listen on (default: 127.0.0.1). Any but the loopback needs a key."""
    port: Annotated[int, whole(0, 65535)] = 8000
    """The port (default: 8000); 0 takes a free one."""
    api_key: Annotated[str | None, named("KEY")] = None
    """The bearer token that clients must send. SPECJAX_API_KEY keeps it out of the process list."""
    model_name: Annotated[str | None, named("NAME")] = None
    """The name that clients ask for (default: the target's)."""
    max_requests: Annotated[int, whole(1)] = 256
    """The most choices that are running or waiting (default: 256)."""
    max_body_mb: Annotated[float, real(0.001, 1000)] = 8
    """The largest body of a request, in megabytes (default: 8)."""


def run(arguments: Sequence[str], summary: str) -> None:
    groups = {"server": Serving, "model": Loading, "reuse": Reuse, "drafting": Drafting}
    _, given = parse("serve", summary, arguments, Flags, groups)
    own = {
        name: x.check(name, given.pop(name)) for name, x in ranges(Serving).items() if name in given
    }
    serving = Serving(**own)
    key = (serving.api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None
    try:
        from specjax.server import app, run
    except ModuleNotFoundError as error:
        raise SpecjaxError(
            f'The server needs {error.name}. In a clone of specjax, run: pip install ".[serve]".'
        ) from None
    with run.bind(serving.host, serving.port, has_key=bool(key)) as bound:
        engine, _ = open_engine(given)
        if spans_processes(engine.mesh):
            raise SpecjaxError("The server runs in one process. Give it one host's devices.")
        defaults = engine.model.defaults
        if defaults.options.max_new_tokens == DEFAULT_MAX_NEW_TOKENS:
            longer = dataclasses.replace(defaults.options, max_new_tokens=_MAX_NEW_TOKENS)
            engine.model = engine.model._replace(defaults=defaults._replace(options=longer))
        run.warm_up(engine, serving.max_requests)
        name = serving.model_name or given.get("target", DEFAULT_TARGET)
        limits = serving.max_requests, round(1e6 * serving.max_body_mb)
        run.serve(app.Service(engine, name, key, *limits), bound)
