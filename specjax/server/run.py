"""Listens, and serves until a signal comes."""

import ipaddress
import logging
import signal
import socket

import uvicorn

from specjax.engine import Engine
from specjax.errors import SpecjaxError
from specjax.server.app import Service

logger = logging.getLogger(__name__)


def bind(host: str, port: int, *, has_key: bool) -> socket.socket:
    """The address is claimed before a model loads, and takes no connection until it is served."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise SpecjaxError(
                f"Other machines can reach {host}, so it needs a key. Give --api-key, or set "
                "SPECJAX_API_KEY."
            )
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise SpecjaxError(
            f"Port {port} of {host} cannot be used ({error}). Choose another --host or --port."
        ) from None
    return bound


def warm_up(engine: Engine, max_requests: int) -> None:
    """One request's programs compile now, and those of wider batches in the background."""
    engine.generate([0], max_new_tokens=min(3, engine.max_length - 1), eos_token_id=[])
    scheduler, footprint = engine.scheduler, engine.scheduler.footprint
    capacity = scheduler.programs.smallest
    for batch in footprint.wider_batches(footprint.batch_for(max_requests, capacity)):
        scheduler.prepare(batch, capacity)


def make_server(service: Service) -> uvicorn.Server:
    config = uvicorn.Config(service.app(), log_level="warning", ws="none", server_header=False)
    return uvicorn.Server(config)


def serve(service: Service, bound: socket.socket) -> None:
    """After SIGTERM it takes no new request, and returns when the running ones have ended."""
    server, (host, port, *_) = make_server(service), bound.getsockname()
    # uvicorn has its own handler meanwhile, and raises the signal again when it is done.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    bound.listen()
    logger.info(
        "Serving %s at http://%s:%d/v1", service.name, f"[{host}]" if ":" in host else host, port
    )
    server.run([bound])
