"""Runs the Makefile's goals that install, as a user would after the tests' own build."""

import os

from support.harness import BUILD, ROOT, run

# The make that runs the tests hands its settings down through these.
OUTSIDE_MAKE = {"MAKEFLAGS": "", "MAKELEVEL": "", "MFLAGS": ""}


def make(*arguments, folder=ROOT, build=BUILD, env=None, **options):
    words = ["make", "-C", folder, "--no-print-directory", f"BUILD={build}", *arguments]
    return run(words, env=OUTSIDE_MAKE | (env or {}), **options)


def first_on_path(folder):
    return {"PATH": f"{folder}:{os.environ['PATH']}"}
