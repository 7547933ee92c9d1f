"""Debian's etcd for a test, driven from outside by etcdctl."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.fleet import free_port, wait_until


class EtcdServer:
    """`inside` is a command prefix, such as `ip netns exec NAME`. `tls` names a folder with ca, server and client."""

    def __init__(self, directory, host="127.0.0.1", inside=(), tls=None, gateway=True):
        self.directory, self.inside, self.tls = Path(directory), list(inside), tls
        self.directory.mkdir(parents=True, exist_ok=True)
        self.url = f"{'https' if tls else 'http'}://{host}:{free_port()}"
        self.peer_url = f"http://127.0.0.1:{free_port()}"
        self.user = None
        self.gateway = gateway

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        options = {
            "data-dir": self.directory / "data",
            "listen-client-urls": self.url,
            "advertise-client-urls": self.url,
            "listen-peer-urls": self.peer_url,
            "initial-advertise-peer-urls": self.peer_url,
            "initial-cluster": f"default={self.peer_url}",
            "heartbeat-interval": 20,
            "election-timeout": 200,
            "bcrypt-cost": 4,
            "enable-grpc-gateway": self.gateway,
        }
        if self.tls:
            options |= {"cert-file": self.tls / "server.pem", "key-file": self.tls / "server.pem"}
            options |= {"trusted-ca-file": self.tls / "ca.pem", "client-cert-auth": "true"}
        with (self.directory / "log").open("ab") as log:
            command = [*self.inside, "etcd", *(f"--{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_until(lambda: self._run("--command-timeout=500ms", "get", "/").returncode == 0, "etcd")
        except BaseException:
            self.kill()
            raise
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ctl(self, *arguments):
        done = self._run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def put(self, key, value, lease=None):
        self.ctl("put", key, value if isinstance(value, str) else json.dumps(value), *["--lease", lease] * bool(lease))

    def grant(self, seconds):
        return self.ctl("lease", "grant", str(seconds)).split()[1]

    def keys(self, prefix):
        lines = self.ctl("get", "--prefix", prefix).splitlines()
        return {key.removeprefix(prefix): value for key, value in zip(lines[::2], lines[1::2], strict=True)}

    def _run(self, *arguments):
        options = [f"--endpoints={self.url}", *[f"--user={self.user}"] * bool(self.user)]
        if self.tls:
            options += [f"--cacert={self.tls}/ca.pem", f"--cert={self.tls}/client.pem", f"--key={self.tls}/client.pem"]
        command = [*self.inside, "etcdctl", *options, *arguments]
        env = {**os.environ, "ETCDCTL_API": "3"}
        return subprocess.run(command, capture_output=True, text=True, env=env, timeout=20, check=False)
