"""The command that serves the dashboard."""

import contextlib
import importlib.util
import ipaddress
import re
import secrets
import sys
from typing import Annotated

import typer

from tunequeue.cli.common import PasswordFile, Url, reach
from tunequeue.errors import OptionError, TunequeueError


def dashboard(
    url: Url = None,
    password_file: PasswordFile = None,
    host: Annotated[
        str, typer.Option(envvar="TUNEQUEUE_DASHBOARD_HOST", help="The address to serve on.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="TUNEQUEUE_DASHBOARD_PORT", min=0, max=65535)] = 8080,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(
            envvar="TUNEQUEUE_DASHBOARD_ALLOW_HOST",
            metavar="NAME",
            help="A further name that it is reached by, such as a proxy's. Repeat it for more.",
        ),
    ] = None,
) -> None:
    """Serve the Optuna dashboard, and live pages of the pool's workers, runs and trials."""
    if not importlib.util.find_spec("optuna_dashboard"):
        raise TunequeueError(
            "The dashboard is an extra. Install it with `pip install optuna-dashboard==0.21.0 plotly`."
        )
    names = [name for given in allow_host or [] for name in given.replace(",", " ").split()]
    for name in names:
        if not re.fullmatch(r"[\w.-]+", name):
            raise OptionError(f"--allow-host is {name!r}. Give one host's name alone, such as tune.example.org.")
    from tunequeue.client.storage import Storage
    from tunequeue.web.server import make_server, site

    token = secrets.token_hex(24)
    storage = Storage._over(reach(url, password_file, create=True))
    server = make_server(host, port, site(storage, token, [host, *names]))
    if not ipaddress.ip_address(server.socket.getsockname()[0]).is_loopback:
        print("Warning: the dashboard has no login. Whoever reaches it can change and delete studies.", file=sys.stderr)
    address = f"http://{f'[{host}]' if ':' in host else host}:{server.server_port}"
    with contextlib.suppress(KeyboardInterrupt):
        print(
            f"The dashboard is at {address}/\nWorkers, runs, logs and files are at {address}/pool?token={token}",
            flush=True,
        )
        server.serve_forever()
