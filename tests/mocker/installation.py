"""Finds the Dynamo that `install` set up."""

import os
import sys
from pathlib import Path

from errors import HarnessError


def folder() -> Path:
    named = os.environ.get("DYNAMO")
    if not named or not Path(named, "model/tokenizer.json").is_file():
        raise HarnessError(
            "DYNAMO does not name an installation; run `tests/mocker/install FOLDER` and set it to FOLDER"
        )
    return Path(named).resolve()


def python() -> Path:
    return folder() / "bin/python"


def model() -> Path:
    return folder() / "model"


def switch_interpreter() -> None:
    """Starts this script again under Dynamo's Python, unless that is the one running."""
    if Path(sys.prefix).resolve() == folder():
        return
    if not (folder() / "pyvenv.cfg").is_file():
        raise HarnessError(f"{folder()} is not a virtual environment; run `tests/mocker/install` on it")
    os.execv(python(), [str(python()), *sys.argv])
