"""A PostgreSQL server of a test's own, on loopback."""

import contextlib
import itertools
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg

from tests.support.fleet import free_port, wait_until

PASSWORD = "pg-test-password"


class PostgresServer:
    def __enter__(self):
        servers = sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
        assert servers, "PostgreSQL is missing: apt-get install postgresql"
        self._programs = servers[-1].parent
        self._directory = Path(tempfile.mkdtemp(prefix="fleet-postgres-"))  # pytest's own are closed to other users.
        self._account = {"cwd": self._directory}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            os.chown(self._directory, nobody.pw_uid, nobody.pw_gid)
            self._account |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        self._names = itertools.count()
        self.port = free_port()
        (self._directory / "password").write_text(PASSWORD)
        options = ["-D", "data", "-U", "fleet", "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        subprocess.run([self._programs / "initdb", *options, "--locale=C"], check=True, **self._account)
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._directory)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        command.append("-F")  # No fsync, so that recovery does not wait for every earlier test's database.
        self._process = subprocess.Popen(command, **self._account)
        ready = [self._programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        wait_until(lambda: subprocess.run(ready, check=False).returncode == 0, "PostgreSQL to start", 90)

    def stop(self):
        """An immediate shutdown, after which the server recovers as from a crash."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait(30)

    @contextlib.contextmanager
    def frozen(self):
        """Stops the processes that serve the open connections."""

        def send(number):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)

        processes = psutil.Process(self._process.pid).children()
        send(signal.SIGSTOP)
        try:
            yield
        finally:
            send(signal.SIGCONT)

    def url(self, database):
        return f"postgresql://fleet:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def new_database(self, encoding="UTF8"):
        name = f"store_{next(self._names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}")
        return self.url(name)
