"""Runs the CPU benchmarks, each family in a process of its own, so that no peer's threads outlive its races."""

import argparse
import subprocess
import sys

FAMILIES = (
    "points",
    "geometry",
    "formats",
    "recurrent",
    "scan",
    "compiler",
    "export",
    "modules",
    "int8",
    "reparam",
    "precision",
    "conversion",
    "cliffs",
    "instruction_sets",
    "startup",
)


def run(module, *arguments):
    return subprocess.run([sys.executable, "-m", f"benchmarks.{module}", *arguments]).returncode == 0


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("families", nargs="*", metavar="family", help=f"any of {', '.join(FAMILIES)}; all by default")
parser.add_argument("--write", action="store_true", help="put the figures into the docs, and redraw the chart")
options = parser.parse_args()
if unknown := set(options.families) - set(FAMILIES):
    parser.error(f"no family is called {', '.join(sorted(unknown))}")
if failed := [family for family in options.families or FAMILIES if not run(family, *["--write"] * options.write)]:
    sys.exit(f"These failed: {', '.join(failed)}")
