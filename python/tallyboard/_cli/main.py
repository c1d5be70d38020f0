"""Picks the subcommand, and turns its errors into one line and an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tallyboard._cli import check, export, info, ls, rewrite, run
from tallyboard._cli.console import Console
from tallyboard._reading.listener import describe

_READING = {"ls": ls, "export": export, "check": check, "rewrite": rewrite}
# As shells report a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    # Everything after "run" is the program's, whatever it looks like.
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in ([], ["-h"], ["--help"]):
        return run.launch(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="tallyboard")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _READING.items():
        module.declare(commands.add_parser(name, help=module.HELP, description=module.DESCRIPTION))
    informing = commands.add_parser("info", help=info.HELP, description=info.HELP)
    informing.add_argument("directory", nargs="?", help="a log directory: a path or a URL")
    running = commands.add_parser("run", usage=run.USAGE, help=run.HELP, description=run.HELP)
    if (arguments := parser.parse_args()).command == "run":
        running.error("name a script, a module or a command")
    if arguments.command == "info":
        return info.show(arguments.directory)
    return _read(arguments, commands.choices[arguments.command])


def _read(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    console = Console(parser.prog)
    try:
        with console, _exiting_on_signals():
            status: int = _READING[arguments.command].execute(arguments, console)
            sys.stdout.flush()
    except argparse.ArgumentError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        # Or Python would complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (OSError, ValueError, ImportError, MemoryError) as error:
        console.tell(describe(error))
        return 1
    return status or int(console.has_failed)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """A request to stop raises `SystemExit`, so that unfinished output is removed."""
    with ExitStack() as restoring:
        for number in signal.Signals:
            # Under `nohup`, SIGHUP is ignored, and must stay so.
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restoring.callback(signal.signal, number, signal.SIG_DFL)
        yield
