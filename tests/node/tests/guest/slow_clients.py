"""Keeps connections to Docker that never finish a request, or never read its response."""

import signal
import socket

REQUESTS = [
    b"",
    b"POST /containers/a/start HTTP/1.1\r\nHost: docker\r\nX-Never: ",
    b"POST /containers/create HTTP/1.1\r\nHost: docker\r\nContent-Length: 9\r\n\r\n{",
    b"GET /images/probe/get HTTP/1.1\r\nHost: docker\r\n\r\n",
    b"GET /events HTTP/1.1\r\nHost: docker\r\n\r\n",
]

clients = []
for request in REQUESTS * 4:
    client = socket.socket(socket.AF_UNIX)
    client.connect("/run/docker.sock")
    client.sendall(request)
    clients.append(client)
print("holding", flush=True)
signal.pause()
