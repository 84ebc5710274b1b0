"""What both commands share: how faults are reported, and the exit status."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..dialects.diagnostics import CompileError, Error, source_lines
from ..dialects.syntax.text import SourceText

WIDEST_LINE = 160


class UsageError(Exception):
    """The command line itself is wrong: exit status 2."""


class ArgumentParser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, description=description, formatter_class=formatter)
        self.add_argument("file", metavar="FILE", help="IR or StableHLO text; - is standard input")
        self.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


class _Version(argparse.Action):
    def __call__(self, parser, namespace, values, option_string=None) -> None:
        from importlib.metadata import PackageNotFoundError, version

        try:
            ours = version("backlit")
        except PackageNotFoundError:
            ours = "from a checkout that is not installed"
        print(f"{parser.prog} {ours} (xDSL {version('xdsl')})")
        parser.exit()


def report(error: CompileError, source: SourceText | None = None) -> None:
    """Prints `file:line:column: error: problem`, that line with a caret, and the hint."""
    message, position = str(error).split("\n"), error.position
    if position is not None:
        number, column = position.line.data, max(position.column.data, 1) - 1
        if source is not None and position.filename.data == source.filename:
            lines = source.text.split("\n")
        else:
            lines = source_lines(position.filename.data)
        line = "".join(lines[number - 1 : number]).rstrip("\n")
        if line.strip():
            start = max(column - WIDEST_LINE // 2, 0) if len(line) > WIDEST_LINE else 0
            shown = "".join(
                c if c.isprintable() else " " for c in line[start : start + WIDEST_LINE]
            )
            message[1:1] = [shown, " " * min(column - start, len(shown)) + "^"]
    print("\n".join(message), file=sys.stderr)


def run_command(
    parser: ArgumentParser,
    argv: Sequence[str] | None,
    command: Callable[[argparse.Namespace, SourceText], int],
) -> int:
    """Runs `command` on the options and the text of FILE. Turns each fault into a message."""
    name, source = parser.prog, None
    try:
        options = parser.parse_args(argv)
        source = SourceText.read(options.file)
        status = command(options, source)
        sys.stdout.flush()
        return status
    except UsageError as error:
        print(f"{name}: error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 130
    except CompileError as error:
        report(error, source)
    except RecursionError:  # the parser's limit on regions cannot see through calls
        problem = "the regions are nested too deeply once the calls are inlined"
        print(f"{name}: error: {problem}", file=sys.stderr)
    except (Error, IndexError, OSError, MemoryError) as error:
        text = str(error) or "out of memory"
        print(text if "error: " in text else f"{name}: error: {text}", file=sys.stderr)
    return 1


def check_writable(path: str | None) -> None:
    """Refuses an output path before the work is done, not after."""
    if path is None or path == "-":
        return
    folder = os.path.dirname(path) or "."
    if os.path.isdir(path):
        raise Error(f"cannot write {path}: it is a folder; name a file")
    if not os.path.isdir(folder):
        raise Error(f"cannot write {path}: the folder {folder} does not exist")
