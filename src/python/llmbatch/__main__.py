"""python -m llmbatch: the command line of `export` and `report`."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from . import DataError, Dataset, __version__
from ._export import FORMS, Export, Settings
from ._report import Report
from ._wording import visible

FAILED, REFUSED = 1, 2

# The work that is left once nothing has been refused. It returns what to tell the user.
Work = Callable[[], list[str]]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse quotes some of the user's words as they are."""
        super().error(visible(message))


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


def _temperature(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _path(text: str) -> Path:
    """Links are left as they are: that of a pipe, as in --keep <(...), leads to no path."""
    if not text:  # an unset variable, which Path would take for the current folder
        raise argparse.ArgumentTypeError("the path is empty")
    try:
        return Path(text).expanduser()
    except RuntimeError as error:  # an unknown user
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from error


def _real_path(text: str) -> Path:
    """A rename onto a link would replace the link."""
    return Path(os.path.realpath(_path(text)))


def _describe_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folders", metavar="OUT", nargs="+", type=_real_path, help="the output folders of jobs")
    add("--format", required=True, choices=FORMS, help="whose form to write")
    add("-o", "--output", metavar="DIR", required=True, type=_real_path, help="a new folder")
    add("--keep", metavar="FILE", type=_path, help="only the rows that this JSON Lines file names")
    add("--logprobs", metavar="K", type=_count, help="only each target's K best entries")
    add("--max-length", metavar="N", type=_count, help="rows of more than N tokens are unfit")
    add("--skip-unfit", action="store_true", help="leave out and count the rows that do not fit")
    add("--file-rows", metavar="N", type=_count, help="rows in each file")
    add("--kd-temperature", metavar="T", type=_temperature, help="axolotl's kd_temperature")
    add("--model", metavar="DIR", type=_path, help="where tokenizer.json is, for a 0.1.0 folder")
    add("--allow-unfinished", action="store_true", help="export the parts that exist so far")
    parser.set_defaults(prepare=_prepare_export)


def _prepare_export(given: argparse.Namespace) -> Work:
    rows = Dataset(given.folders, allow_unfinished=given.allow_unfinished)
    settings = Settings(
        given.logprobs,
        given.max_length,
        given.file_rows,
        given.kd_temperature,
        given.skip_unfit,
        given.model,
    )
    kept = rows.keep(given.keep) if given.keep else rows
    return Export(kept, FORMS[given.format], settings, given.output).write


def _describe_report(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="OUT", type=_real_path, help="a job's output folder, finished or not")
    page = "the page to write (default: %(default)s)"
    add("-o", "--output", metavar="FILE", type=_real_path, default="report.html", help=page)
    add("--model", metavar="DIR", type=_path, help="where tokenizer.json is, if it has moved")
    parser.set_defaults(prepare=_prepare_report)


def _prepare_report(given: argparse.Namespace) -> Work:
    return Report(Dataset(given.folder, allow_unfinished=True), given.model, given.output).write


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="python -m llmbatch", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"llmbatch {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, about, describe in [
        ("export", "write the rows in the form that a trainer reads", _describe_export),
        ("report", "describe a job's output on one HTML page", _describe_report),
    ]:
        describe(commands.add_parser(name, help=about, description=about, allow_abbrev=False))
    return parser


def _say(message: str) -> None:
    print(f"llmbatch: {visible(message)}", file=sys.stderr)


def main(arguments: list[str]) -> int:
    given = _parser().parse_args(arguments)
    status = REFUSED
    try:
        work: Work = given.prepare(given)
        status = FAILED
        for message in work():
            _say(message)
    except DataError as error:
        _say(f"error: {error}".replace("allow_unfinished=True", "--allow-unfinished"))
        return status
    except OSError as error:
        _say(f"error: cannot write {given.output}: {error}")
        return FAILED
    return 0


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # leaving by an exception removes the draft
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    sys.exit(main(sys.argv[1:]))
