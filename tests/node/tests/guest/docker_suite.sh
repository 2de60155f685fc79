#!/bin/bash
# Uses Docker at $DOCKER_HOST in many ways, and prints a line for each that has no id or time in it.
# shellcheck disable=SC2016 # the containers expand these
set -euo pipefail
cd "$(mktemp -d)"
run() { docker run --network=none "$@"; }
say() { echo "$1: $(tr -d '\r' | tr '\n' ' ')"; }

python3 -c 'import pty, sys; pty.spawn(sys.argv[1:])' \
    docker run --rm -it --network=none probe sh -c 'tty; read -r line; echo got $line' <<<typed |
    grep -o '/dev/pts/0\|got typed' | say terminal
head -c 3000000 /dev/zero | run --rm -i probe sh -c 'wc -c; echo after the end' | say input
{ run --rm probe sh -c 'echo wrong >&2; exit 7' 2>&1 || echo $?; } | say status

began=$(date +%s)
run -di --name suite probe sh -c 'echo first; read -r line; echo $line; read -r line; exit 3' >/dev/null
echo piped | docker exec -i suite cat | say exec
docker stats --no-stream --format '{{.Name}}' suite | say stats
seq 500000 >numbers
docker cp -q numbers suite:/tmp/
docker cp suite:/tmp/numbers - | tar -xO | cmp - numbers && echo same | say cp
exec {logs}< <(docker logs -f suite)
read -r line <&$logs
exec {waited}< <(docker wait suite)
# Docker can drop what a container prints just before it ends, so this one waits to be heard.
mkfifo typed shown
{ docker attach suite || echo $?; } <typed >shown &
{
    echo second >&3
    read -r -t 120 heard
    echo "$heard"
    echo >&3
    cat
} 3>typed <shown | say attach
{ echo "$line"; cat <&$logs; } | say logs
say wait <&$waited
exec {events}< <(exec docker events --since "$began" --filter container=suite --filter event=destroy --format '{{.Action}}')
follower=$!
docker rm suite >/dev/null
head -1 <&$events | say events
kill $follower
{ docker start suite 2>&1 || true; } | say missing

printf 'FROM probe\nCOPY numbers /\nRUN wc -l </numbers >/count\n' >Dockerfile
for kit in 0 1; do
    DOCKER_BUILDKIT=$kit docker build -q --no-cache --network=none -t built . >/dev/null 2>&1
    docker save built >image.tar
    docker rmi built >/dev/null
    { docker load <image.tar; run --rm built cat /count; } | say "build $kit"
    docker rmi built >/dev/null
done

printf 'services: {one: {build: {context: ., network: none}, command: cat /count, network_mode: none}}\n' >compose.yaml
docker compose -p suite up --build --no-log-prefix 2>&1 | grep -o '500000$' | say compose
docker compose -p suite down --rmi local 2>/dev/null

run --rm -v "${DOCKER_HOST#unix://}:/var/run/docker.sock" -v /usr:/usr:ro -v /usr/lib:/lib:ro \
    -v /usr/lib64:/lib64:ro probe docker run --rm --network=none probe echo inner | say socket

python3 - <<'END' | say kept
import http.client, json, os, socket
link = http.client.HTTPConnection("docker")
link.sock = first = socket.socket(socket.AF_UNIX)
first.connect(os.environ["DOCKER_HOST"].removeprefix("unix://"))
def call(method, path, body=None):
    link.request(method, path, body and json.dumps(body), {"Content-Type": "application/json"})
    response = link.getresponse()
    print(response.status)
    return response.read()
call("HEAD", "/_ping")
call("POST", "/containers/create?name=kept", {"Image": "probe", "Cmd": ["sleep", "999"], "NetworkDisabled": True})
call("POST", "/containers/kept/start")
call("POST", "/containers/kept/start")
made = json.loads(call("POST", "/containers/kept/exec", {"Cmd": ["true"]}))
call("POST", f"/exec/{made['Id']}/start", {"Detach": True})
call("POST", "/containers/kept/restart?t=0")
call("GET", "/containers/kept/json")
call("DELETE", "/containers/kept?force=1")
print(link.sock is first)
END
