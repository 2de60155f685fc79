#!/bin/bash
# Runs a command that boots the node, and stops the node afterwards unless KEEP_NODE is set.
[[ -n ${KEEP_NODE-} ]] || trap '"${CARGO:-cargo}" run -q -p gpu-gate-node -- down' EXIT
"$@"
