"""Results on standard output, and warnings and errors on standard error."""

import sys


def say(result: object) -> None:
    print(printable(result), flush=True)


def tell(level: str, message: str) -> None:
    print(f"{level}: {printable(message)}", file=sys.stderr)


def explain(error: Exception) -> str:
    return f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)


def printable(name: object) -> str:
    """A file's name may hold bytes that are no text, or letters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return str(name).encode(encoding, "backslashreplace").decode(encoding)
