"""Clients that keep a gateway busy while a browser watches it."""

import contextlib
import http.client
import json
import socket
import threading
import time

# A test that has failed must not leave its clients running.
LONGEST_SECONDS = 300


def send(public, model, stream=False, **headers):
    """Returns the connection, whose reply has not been read."""
    connection = http.client.HTTPConnection(public.removeprefix("http://"), timeout=LONGEST_SECONDS)
    body = {"model": model, "stream": stream, "messages": [{"role": "user", "content": "hello"}]}
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
    return connection


def give_up(connections):
    for connection in connections:
        connection.sock.shutdown(socket.SHUT_RDWR)
        connection.close()


@contextlib.contextmanager
def traffic(public, model, **request):
    """One request after another, ten a second, until the block ends."""
    stop, deadline = threading.Event(), time.monotonic() + LONGEST_SECONDS

    def client():
        while not stop.wait(0.1) and time.monotonic() < deadline:
            with contextlib.closing(send(public, model, **request)) as connection:
                connection.getresponse().read()

    thread = threading.Thread(target=client, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
