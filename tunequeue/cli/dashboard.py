"""The command that serves the stock Optuna dashboard."""

import contextlib
import ipaddress
import json
import re
import socket
import sys
from typing import TYPE_CHECKING, Annotated, Any
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import typer

from tunequeue.cli.common import PasswordFile, Url, reach
from tunequeue.errors import OptionError, TunequeueError

if TYPE_CHECKING:
    from tunequeue.store.client import Store


def _guarding_renames(site: WSGIApplication, store: "Store") -> WSGIApplication:
    """The dashboard renames by copying and deleting, which for a running study would leave both."""
    from tunequeue.store.reconcile import reconcile

    def guarded(request: WSGIEnvironment, respond: StartResponse) -> Any:
        renamed = re.fullmatch(r"/api/studies/(\d+)/rename", request.get("PATH_INFO", ""))
        if renamed and any(run.study == int(renamed[1]) for run in reconcile(store).runs):
            respond("400 Bad Request", [("Content-Type", "application/json")])
            return [json.dumps({"reason": "This study is running. Rename it when its run has ended."}).encode()]
        return site(request, respond)

    return guarded


def dashboard(
    url: Url = None,
    password_file: PasswordFile = None,
    host: Annotated[
        str, typer.Option(envvar="TUNEQUEUE_DASHBOARD_HOST", help="The address to serve on.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="TUNEQUEUE_DASHBOARD_PORT", min=0, max=65535)] = 8080,
) -> None:
    """Serve the Optuna dashboard over all the pool's studies."""
    import socketserver
    from wsgiref import simple_server

    try:
        import optuna_dashboard
    except ModuleNotFoundError:
        raise TunequeueError("The dashboard is an extra. Install it with `pip install optuna-dashboard`.") from None
    from tunequeue.client.storage import Storage

    class Server(socketserver.ThreadingMixIn, simple_server.WSGIServer):
        daemon_threads = True
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    class QuietHandler(simple_server.WSGIRequestHandler):
        def log_message(self, format: str, *args: Any) -> None:
            pass

    connection = reach(url, password_file, create=True)
    site = _guarding_renames(optuna_dashboard.wsgi(Storage._over(connection)), connection.store)
    try:
        server = simple_server.make_server(host, port, site, Server, QuietHandler)
    except OSError as error:
        raise OptionError(f"Cannot serve on {host}, port {port}: {error}. Give another --host or --port.") from None
    if not ipaddress.ip_address(server.socket.getsockname()[0]).is_loopback:
        print("Warning: the dashboard has no login. Whoever reaches it can change and delete studies.", file=sys.stderr)
    print(f"The dashboard is at http://{f'[{host}]' if ':' in host else host}:{server.server_port}/", flush=True)
    with contextlib.suppress(KeyboardInterrupt):
        server.serve_forever()
