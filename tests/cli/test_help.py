"""Every command's help has an example that parses, and explains its special words."""

import re
import shlex

import pytest

from tallyboard import __version__
from tallyboard._cli.main import parsers

from support.commands import tallyboard

PARSER, COMMANDS = parsers()
# Words that a new user cannot know. A help text avoids each, or has it among its terms.
SPECIAL_WORDS = [
    *("event file", "tag", "scalar", "wall time", "superseded", "purge", "glob", "sparkline"),
    *("kernel", "spool", "monitor", "snapshot", "finding", "fingerprint", "sketch", "probe"),
    *("flight recorder", "distribution step", "due"),
]


def help_of(command):
    status, out, err = tallyboard(*command.split(), "--help")
    assert (status, err) == (0, "")
    return out


def section(text, title):
    """The entries below a title, without the lines that only continue one."""
    found = re.search(rf"^{title}:\n((?:  .*\n)+)", text, re.M)
    return re.findall(r"^  (\S.*)", found[1], re.M) if found else []


def test_the_bare_command_says_what_it_is_and_lists_the_commands():
    status, out, err = tallyboard()
    assert (status, out, err) == (0, help_of(""), "")
    assert "TensorBoard" in out
    assert re.findall(r"^    (\w+)  +\w", out, re.M) == list(COMMANDS)


def test_version():
    assert tallyboard("--version") == (0, f"tallyboard {__version__}\n", "")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_examples_that_parse(command):
    examples = section(help_of(command), "examples")
    assert examples
    for example in examples:
        program, *arguments = shlex.split(example, comments=True)
        assert (program, arguments[0]) == ("tallyboard", command)
        # A command that starts a program passes on the arguments that it does not declare.
        _, unknown = PARSER.parse_known_args(arguments)
        assert not unknown or "ARGUMENT" in COMMANDS[command].format_usage()


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_special_words_are_defined(command):
    text = help_of(command)
    defined = {entry.partition(":")[0].lower() for entry in section(text, "terms")}
    prose = " ".join(text.lower().split())
    assert {word for word in SPECIAL_WORDS if re.search(rf"\b{word}", prose)} <= defined


@pytest.mark.parametrize("command", COMMANDS)
def test_each_argument_and_placeholder_is_explained(command):
    parser = COMMANDS[command]
    assert [action.dest for action in parser._actions if not action.help] == []
    # A placeholder that stands only in the usage line is explained nowhere.
    usage, _, rest = help_of(command).partition("\n\n")
    placeholders = set(re.findall(r"\b[A-Z]+\b", usage))
    assert {name for name in placeholders if not re.search(rf"\b{name}\b", rest)} == set()
