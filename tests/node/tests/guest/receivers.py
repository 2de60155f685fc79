"""A chat server's webhook on port 8080 and a mail server on port 25, which print what they get."""

import socketserver
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        print("POST", self.path, body.decode())
        self.send_response(200)
        self.end_headers()


class Mail(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        self.wfile.write(b"220 ready\r\n")
        is_in_message = False
        for line in self.rfile:
            print(line.decode().rstrip())
            if is_in_message and line != b".\r\n":
                continue
            is_in_message = line.lower() == b"data\r\n"
            if line.lower() == b"quit\r\n":
                self.wfile.write(b"221 bye\r\n")
                return
            self.wfile.write(b"354 go on\r\n" if is_in_message else b"250 ok\r\n")


socketserver.TCPServer.allow_reuse_address = True
mail = socketserver.TCPServer(("127.0.0.1", 25), Mail)
webhook = HTTPServer(("127.0.0.1", 8080), Webhook)
threading.Thread(target=mail.serve_forever).start()
print("listening")
webhook.serve_forever()
