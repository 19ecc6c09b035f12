"""Prints which of the modules named as arguments are installed, without importing any."""

import sys
from importlib.util import find_spec


def main() -> None:
    print(*filter(find_spec, sys.argv[1:]), sep="\n")
