"""The `specjax` command. Results go to standard output, and progress to standard error."""

import importlib.metadata
import os
import sys
from collections.abc import Sequence

from specjax.cli import cache, compare, doctor, draft, evaluate, generate, train
from specjax.cli.hosts import join_hosts
from specjax.cli.process import take_memory_as_needed
from specjax.cli.progress import progress_on_stderr
from specjax.cli.terminal import printable
from specjax.errors import SpecjaxError, cause_of

_COMMANDS = {
    "generate": generate,
    "draft": draft,
    "train": train,
    "eval": evaluate,
    "compare": compare,
    "doctor": doctor,
    "cache": cache,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, which is 2 after a mistake of the user's."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or [""]
    status = 0
    try:
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(importlib.metadata.version("specjax"))
        elif command not in _COMMANDS:
            problem = f"Unknown command {command!r}." if command else "Name a command."
            raise SpecjaxError(f"{problem}\n{_usage()}")
        else:
            with progress_on_stderr():
                take_memory_as_needed()
                join_hosts()
                status = _COMMANDS[command].run(rest) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone, as `head` does.
        _discard_output()
        return 141
    except Exception as error:
        if (cause := cause_of(error)) is None:
            raise
        try:
            sys.stdout.flush()
        except OSError:
            _discard_output()
        print(f"specjax: error: {printable(cause)}", file=sys.stderr)
        return 2
    return status


def _discard_output() -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _usage() -> str:
    lines = [f"  {name:10}{module.SUMMARY}" for name, module in _COMMANDS.items()]
    return "\n".join(["usage: specjax COMMAND [--help]", *lines])
