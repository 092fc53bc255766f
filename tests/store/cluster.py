"""A throwaway PostgreSQL server on loopback."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from glob import glob
from pathlib import Path

PASSWORD = "hunter2-of-the-store"


def binaries():
    found = max(glob("/usr/lib/postgresql/*/bin/initdb"), default=None) or shutil.which("initdb")
    return found and Path(found).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Cluster:
    def __enter__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="keepwarm-postgres-")), free_port()
        self._user = "postgres" if os.geteuid() == 0 else None  # the server refuses to run as root
        if self._user:
            shutil.chown(self.folder, self._user)
        (self.folder / "password").write_text(PASSWORD)
        self._run("initdb", "-Ddata", "-Ukeepwarm", "-Apassword", "--pwfile=password", "-EUTF8", "--no-locale", "-N")
        self.start()
        return self

    def __exit__(self, *_):
        if (self.folder / "data" / "postmaster.pid").exists():
            self.crash()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        command = [binaries() / program, *arguments]
        subprocess.run(command, cwd=self.folder, user=self._user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        self._run("pg_ctl", "start", "-Ddata", "-llog", "-o", f"-h 127.0.0.1 -p {self.port} -k {self.folder}")

    def crash(self):
        self._run("pg_ctl", "stop", "-Ddata", "-mimmediate")

    def new_store(self):
        """The URL of an empty schema."""
        import psycopg

        url, schema = f"postgresql://keepwarm:{PASSWORD}@127.0.0.1:{self.port}/postgres", f"s{secrets.token_hex(6)}"
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"
