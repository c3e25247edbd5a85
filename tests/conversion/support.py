from typer.testing import CliRunner

from fusewright.cli import app


def command(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert status in (None, result.exit_code), result.output
    return result


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused(folder, *arguments):
    """The message of a command that fails, and leaves the folder as it was."""
    before = contents(folder)
    result = command(*arguments, status=2 if arguments[0] == "audit" else 1)
    assert contents(folder) == before
    return result.stderr.splitlines()[-1]
