"""Picks the subcommand, and turns its errors into one line and an exit status."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tallyboard import _native
from tallyboard._cli import check, diagnose, diff, export, info, ls, report, rewrite, run, watch
from tallyboard._cli.console import Console
from tallyboard._cli.help import Parser
from tallyboard._reading.listener import describe

_DESCRIPTION = (
    "tallyboard writes and reads TensorBoard logs. Its commands take the logs of any writer. "
    "Each COMMAND has a help text of its own."
)
_EXAMPLES = ["tallyboard run train.py", "tallyboard ls runs", "tallyboard export --help"]
_READING = {
    "ls": ls,
    "export": export,
    "check": check,
    "rewrite": rewrite,
    "diagnose": diagnose,
    "diff": diff,
    "report": report,
}
# As shells report a process that SIGINT or SIGPIPE has ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main() -> int:
    """Runs the command in `sys.argv`, and returns its exit status."""
    # Everything after "run" is the program's, whatever it looks like.
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in ([], ["-h"], ["--help"]):
        return run.launch(sys.argv[2:])
    parser, commands = parsers()
    if sys.argv[1:2] == ["watch"]:
        return watch.launch(sys.argv[2:], commands["watch"])
    arguments = parser.parse_args()
    if arguments.command is None:
        parser.print_help()
        return 0
    if arguments.command == "run":
        commands["run"].error("name a script, a module or a command")
    if arguments.command == "info":
        return info.show(arguments.directory)
    return _read(arguments, commands[arguments.command])


def parsers() -> tuple[Parser, dict[str, Parser]]:
    """The parser of the whole command line, and each command's by name."""
    parser = Parser(prog="tallyboard", description=_DESCRIPTION, examples=_EXAMPLES)
    parser.add_argument("--version", action="version", version=f"tallyboard {_native.VERSION}")
    adding = parser.add_subparsers(dest="command", title="commands", metavar="COMMAND")
    commands = {
        name: adding.add_parser(
            name, help=module.HELP, description=module.DESCRIPTION, examples=module.EXAMPLES
        )
        for name, module in {"watch": watch, **_READING, "info": info, "run": run}.items()
    }
    for name, module in _READING.items():
        module.declare(commands[name])
    commands["info"].add_argument("directory", nargs="?", help="a log directory: a path or a URL")
    watch.declare(commands["watch"])
    commands["run"].usage = run.USAGE
    return parser, commands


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
