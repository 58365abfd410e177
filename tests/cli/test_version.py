import tomllib

from typer.testing import CliRunner

from tests.support.data import ROOT
from volcano_ray.cli.commands import app


def test_the_version_is_the_project_s():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert CliRunner().invoke(app, ["--version"]).stdout == f"volcano-ray {version}\n"
