"""The `tallyboard` command."""

import argparse
import os
import shutil
import subprocess
import sys

from tallyboard import _native, _startup

_RUN_USAGE = "tallyboard run (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"
_RUN_HELP = "run a program and the workers it starts with tallyboard in place of the other writers"


def _run(arguments: list[str]) -> int:
    # Through the environment, because spawned and torchrun workers are new interpreters.
    paths = [os.path.dirname(_startup.__file__), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    program = None
    if not os.path.exists(arguments[0]):
        beside_python = os.path.dirname(sys.executable)
        program = shutil.which(arguments[0], path=beside_python) or shutil.which(arguments[0])
    command = [program, *arguments[1:]] if program else [sys.executable, *arguments]
    if sys.platform == "win32":
        return subprocess.call(command, env=environment)
    # The same process, so that signals and the exit status are the program's own.
    return os.execve(command[0], command, environment)


def _main() -> int:
    parser = argparse.ArgumentParser(prog="tallyboard")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the version, the kernel and the thread count")
    run = commands.add_parser("run", usage=_RUN_USAGE, help=_RUN_HELP, description=_RUN_HELP)
    # Everything after "run" is the program's, whatever it looks like.
    if sys.argv[1:2] == ["run"] and sys.argv[2:3] not in ([], ["-h"], ["--help"]):
        return _run(sys.argv[2:])
    if parser.parse_args().command == "run":
        run.error("name a script, a module or a command")
    kernel, threads = _native.runtime()
    print(f"tallyboard {_native.VERSION}")
    print(f"kernel: {kernel} (this CPU has: {', '.join(_native.kernels())})")
    print(f"threads: {threads}")
    return 0


if __name__ == "__main__":
    sys.exit(_main())
