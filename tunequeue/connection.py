"""From a URL, the environment or the current folder to a pool."""

import os
from pathlib import Path
from typing import NamedTuple

from tunequeue.errors import OptionError
from tunequeue.local import pool as local_pool
from tunequeue.store.link import SCHEMES, Link, with_password
from tunequeue.text import without_password


class Connection(NamedTuple):
    link: Link
    local: local_pool.LocalPool | None = None


def chosen_url(url: str | None) -> str | None:
    return (url or os.environ.get("TUNEQUEUE_URL") or "").strip() or None


def connect(url: str | None = None, password_file: str | Path | None = None, create: bool = True) -> Connection:
    """Without `create`, a folder that has no pool yet is not given one."""
    if (url := chosen_url(url)) is None:
        if not create and not local_pool.exists(Path.cwd()):
            raise KeyError(
                f"There is no study in {os.getcwd()}. Go to the folder that the script ran in, "
                "or give the pool's URL with --url or TUNEQUEUE_URL."
            )
        return connect_local(Path.cwd())
    if url.partition("://")[0] not in SCHEMES:
        raise OptionError(
            f"{without_password(url)!r} is not a Redis URL. Give redis://HOST:PORT, rediss://HOST:PORT for TLS, "
            "or unix:///PATH."
        )
    link = Link(with_password(url, password_file or os.environ.get("TUNEQUEUE_PASSWORD_FILE")))
    link.check()
    return Connection(link)


def connect_local(folder: Path) -> Connection:
    pool = local_pool.join(folder)
    pool.link.call("ping")
    return Connection(pool.link, pool)
