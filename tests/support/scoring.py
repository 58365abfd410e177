import json

from typer.testing import CliRunner

from volcano_ray.cli import printing
from volcano_ray.cli.commands import app


def command(*arguments):
    """Runs a command that starts no Ray. Its exit status joins the JSON that it prints."""
    try:
        result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    finally:
        printing.output.file = None  # a run ties it to the runner's stream, which is now closed
    return json.loads(result.stdout) | {"status": result.exit_code, "notes": result.stderr}


def score(task, data, answers=None, *more):
    return command(
        "score", task, "--data", data, *(["--answers", answers] if answers else []), *more
    )


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def dump(path, value):
    path.write_text(json.dumps(value))
    return path
