"""Signs in to the node's JupyterHub as a browser does, and runs a command in a notebook's cell.

Usage: notebook.py USER COMMAND. With no arguments, it only checks that the hub answers.
"""

import ast
import asyncio
import json
import sys
import time
import uuid

import requests
from tornado.httpclient import HTTPRequest
from tornado.websocket import websocket_connect

HUB = "127.0.0.1:8000"
browser = requests.Session()


def xsrf(path):
    return browser.cookies.get("_xsrf", path=path)


def sign_in(user):
    """Returns the id of the user's kernel, after starting their server and the kernel if need be."""
    form = {"username": user, "password": "notebook", "_xsrf": xsrf("/hub/")}
    page = browser.post(f"http://{HUB}/hub/login", data=form)
    while not page.url.startswith(f"http://{HUB}/user/{user}/"):
        page.raise_for_status()
        time.sleep(2)
        page = browser.get(f"http://{HUB}/hub/spawn-pending/{user}")
    browser.headers["X-XSRFToken"] = xsrf(f"/user/{user}/")
    kernels = f"http://{HUB}/user/{user}/api/kernels"
    return (browser.get(kernels).json() or [browser.post(kernels).json()])[0]["id"]


async def run_cell(user, kernel, command):
    """Returns the command's output from the cell's reply, since its printed stream may lag."""
    url = f"://{HUB}/user/{user}/api/kernels/{kernel}/channels"
    headers = browser.prepare_request(requests.Request("GET", "http" + url)).headers
    socket = await websocket_connect(
        HTTPRequest("ws" + url, headers=dict(headers), request_timeout=300)
    )
    cell = uuid.uuid4().hex
    header = {
        "msg_id": cell,
        "msg_type": "execute_request",
        "session": "test",
        "version": "5.3",
    }
    request = {
        "header": header,
        "parent_header": {},
        "metadata": {},
        "channel": "shell",
    }
    content = {
        "code": f"import subprocess; output = subprocess.getoutput({command!r})",
        "user_expressions": {"output": "output"},
        "silent": False,
    }
    await socket.write_message(json.dumps({**request, "content": content}))
    while True:
        message = json.loads(await socket.read_message())
        is_reply = message["header"]["msg_type"] == "execute_reply"
        if is_reply and message["parent_header"]["msg_id"] == cell:
            reply = message["content"]
            assert reply["status"] == "ok", reply
            output = reply["user_expressions"]["output"]
            return ast.literal_eval(output["data"]["text/plain"])


browser.get(f"http://{HUB}/hub/login").raise_for_status()
if sys.argv[1:]:
    user, command = sys.argv[1:]
    print(asyncio.run(run_cell(user, sign_in(user), command)))
