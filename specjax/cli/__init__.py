"""The `specjax` command. Results go to standard output, and progress to standard error."""

import atexit
import gc
import importlib
import os
import sys
from collections.abc import Sequence

from specjax.errors import SpecjaxError, cause_of
from specjax.text.renderer import RENDERER

# Each command's module, which is imported only when it runs, and its summary.
_COMMANDS = {
    "generate": ("generate", "Answer a prompt, or each prompt of a file."),
    "chat": ("chat", "Talk with a model in the terminal."),
    "serve": ("serve", "Serve a model through the OpenAI API."),
    "draft": ("draft", "Draw the tree of one round, with its probabilities and the accepted path."),
    "train": ("train", "Train a drafter for a target, from prompts."),
    "eval": ("evaluate", "Measure tokens per round, and speed against plain decoding."),
    "compare": ("compare", "Check the output against transformers and against plain decoding."),
    "doctor": (
        "doctor",
        "Check and time the kernels on this device, and print a report for a bug.",
    ),
    "cache": ("cache", "List or clear what specjax keeps between runs."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, which is 2 after a mistake of the user's."""
    command, *rest = list(sys.argv[1:] if arguments is None else arguments) or [""]
    status = 0
    try:
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(importlib.import_module("importlib.metadata").version("specjax"))
        elif command not in _COMMANDS:
            problem = f"Unknown command {command!r}." if command else "Name a command."
            raise SpecjaxError(f"{problem}\n{_usage()}")
        else:
            status = _run(*_COMMANDS[command], rest, is_process=arguments is None)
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
        from specjax.cli.terminal import printable

        print(f"specjax: error: {printable(cause)}", file=sys.stderr)
        return 2
    return status


def _run(module: str, summary: str, arguments: Sequence[str], *, is_process: bool) -> int:
    """In a process of its own, Python need not search its modules for garbage, now or at exit."""
    if module in ("generate", "chat", "draft"):
        RENDERER.start()  # Its imports then overlap ours.
    if is_process:
        gc.disable()
        atexit.register(gc.freeze)
    from specjax.cli.hosts import join_hosts
    from specjax.cli.process import take_memory_as_needed
    from specjax.cli.progress import progress_on_stderr

    command = importlib.import_module(f"specjax.cli.{module}")
    if is_process:
        gc.freeze()
        gc.enable()
    with progress_on_stderr():
        take_memory_as_needed()
        join_hosts()
        return command.run(arguments, summary) or 0


def _discard_output() -> None:
    """Python would complain again when it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _usage() -> str:
    lines = [f"  {name:10}{summary}" for name, (_, summary) in _COMMANDS.items()]
    return "\n".join(["usage: specjax COMMAND [--help]", *lines])
