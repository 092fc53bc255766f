"""Applications that fork. Each runs as a process of its own: `python -m tests.faults.forking NAME STATE URL`."""

import ctypes
import os
import signal
import sys
import threading

import anthropic

import keepwarm
from tests.gateway.support import HELLO


def send(middleware, url, count=1):
    with anthropic.Anthropic(base_url=url, api_key="dummy", middleware=[middleware], max_retries=0) as client:
        for _ in range(count):
            assert client.messages.with_raw_response.create(**HELLO).headers["keepwarm-action"] == "new"


def daemon(state, url, fork=os.fork):
    """The parent exits. The child sends five requests for each line on its input."""
    middleware = keepwarm.Middleware(state=state, platform="anthropic")
    send(middleware, url)
    if fork():
        os._exit(0)
    for _ in sys.stdin:
        send(middleware, url, 5)
        print("sent", flush=True)


def daemon_without_hooks(state, url):
    def fork():
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()
        return ctypes.PyDLL(None).fork()

    daemon(state, url, fork)


def busy(state, url):
    """Forks while other threads use the store, and prints how each child ended."""
    middleware, stop = keepwarm.Middleware(state=state, platform="anthropic", keep_alive=True), threading.Event()
    send(middleware, url)

    def work():
        while not stop.is_set():
            keepwarm.Middleware(state=state, platform="anthropic", keep_alive=True)._shared.engine.ledger.probe()

    def write():
        while not stop.wait(0.01):
            with middleware._shared.engine.ledger.database.transaction(exclusive=True) as connection:
                connection.execute("SELECT 1").fetchall()
                stop.wait(0.01)

    threads = [threading.Thread(target=target) for target in (work, write)]
    for thread in threads:
        thread.start()
    children = []
    for _ in range(6):
        stop.wait(0.015)
        if not (child := os.fork()):
            signal.alarm(20)
            send(middleware, url)
            send(keepwarm.Middleware(state=state, platform="anthropic"), url)
            os._exit(0)
        children.append(child)
    stop.set()
    for thread in threads:
        thread.join()
    send(middleware, url)
    print(*(os.waitpid(child, 0)[1] for child in children))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
