#!/bin/bash
# Tests the alert rules, and the queries that the manual gives.
set -euo pipefail
cd "$(dirname "$0")/.."

promtool check rules config/alerts.yml
promtool test rules tests/prometheus.yml
fence='```'
untested=$(sed -n "/^${fence}promql/,/^$fence\$/{/^[a-z(]/p}" docs/guide/monitoring.md |
    grep -vxFf <(sed -n 's/^ *- expr: //p' tests/prometheus.yml) || true)
if [[ $untested ]]; then
    echo "tests/prometheus.yml does not test: $untested" >&2
    exit 1
fi
