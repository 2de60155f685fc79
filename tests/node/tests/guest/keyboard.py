"""Presses Ctrl-Z and Ctrl-C in a shell on a terminal, while `gpu-gate run` has a command running."""

import os
import pty


def main() -> None:
    pid, terminal = pty.fork()
    if pid == 0:
        os.execvp("bash", ["bash", "--norc", "-i"])

    def press(keys: bytes, answer: bytes) -> None:
        os.write(terminal, keys)
        seen = b""
        while answer not in seen:
            seen += os.read(terminal, 4096)

    press(b"gpu-gate run sh -c 'echo $((6 * 7))ready; exec tr a-z A-Z'\n", b"42ready")
    press(b"\x1a", b"Stopped")
    press(b"fg\n", b"exec tr")
    press(b"typed\n", b"TYPED")
    press(b"\x03", b"$ ")
    press(b"echo status $?\n", b"status 130")
    print("stopped, resumed and interrupted")


main()
