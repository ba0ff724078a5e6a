"""A Redis that seems far away: a proxy on loopback that holds back all bytes for half a round trip each way."""

import asyncio
import contextlib
import multiprocessing
import socket
import time


async def _carry(reader, writer, delay):
    queue = asyncio.Queue()

    async def deliver():
        with contextlib.suppress(OSError):
            while (item := await queue.get())[1]:
                await asyncio.sleep(item[0] - time.monotonic())
                writer.write(item[1])
        writer.close()

    delivering = asyncio.create_task(deliver())
    with contextlib.suppress(OSError):
        while data := await reader.read(2**20):
            queue.put_nowait((time.monotonic() + delay, data))
    queue.put_nowait((0, b""))
    await delivering


async def _serve(listener, port, round_trip):
    async def connect(near_reader, near_writer):
        near_writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(
            _carry(near_reader, far_writer, round_trip / 2), _carry(far_reader, near_writer, round_trip / 2)
        )

    await (await asyncio.start_server(connect, sock=listener)).serve_forever()


@contextlib.contextmanager
def far(url, round_trip):
    """Yields a URL that leads to the Redis on loopback at `url`."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        serving = lambda: asyncio.run(_serve(listener, int(url.rpartition(":")[2]), round_trip))  # noqa: E731
        proxy = multiprocessing.get_context("fork").Process(target=serving, daemon=True)
        proxy.start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            proxy.kill()
            proxy.join()
