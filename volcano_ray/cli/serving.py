"""The `serve` subcommand."""

import signal
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Annotated

import typer

from volcano_ray.cli import printing
from volcano_ray.cli.options import Chosen, with_flags
from volcano_ray.core.errors import missing_extra
from volcano_ray.methods.settings import MethodSettings
from volcano_ray.serve.settings import API_KEY_VARIABLE, ServeSettings


@with_flags("Service", "Model", "Method")
def serve(
    chosen: Chosen,
    host: Annotated[str, typer.Option(help="Any but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    name: Annotated[str, typer.Option(help="For the --pool of `run` and `eval`.")] = "default",
    api_key: Annotated[
        str | None, typer.Option(envvar=API_KEY_VARIABLE, help="Safer in the environment.")
    ] = None,
) -> None:
    """Serve an OpenAI-compatible API and a chat page. Each --mode adds a method of your own."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "mmh3"))):
        raise missing_extra("serving", "serve")
    from volcano_ray.serve.modes import Modes
    from volcano_ray.serve.running import serving

    modes = Modes(**chosen.among(MethodSettings), options=chosen.options())
    settings = chosen.model(), modes, ServeSettings(**chosen.among(ServeSettings))
    printing.reserve_output()
    printing.note("Starting Ray Serve and loading the model.")
    with suppress(KeyboardInterrupt), serving(name, host, port, api_key, *settings) as service:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        printing.announce(service.model, None)
        printing.note(
            f"Batch jobs: --pool {name}\nMetrics: {service.metrics_url} (with Ray's token)"
        )
        printing.output.print(f"Ready: {service.url}/ for the page, {service.url}/v1 for the API")
        threading.Event().wait()
