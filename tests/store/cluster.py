"""A throwaway PostgreSQL server on loopback."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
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

    def url(self, database="postgres", port=None):
        return f"postgresql://keepwarm:{PASSWORD}@127.0.0.1:{port or self.port}/{database}"

    def execute(self, *statements):
        """The rows of the last one."""
        import psycopg

        with psycopg.connect(self.url(), autocommit=True) as connection:
            cursor = [connection.execute(statement) for statement in statements][-1]
            return cursor.fetchall() if cursor.description else None

    def new_store(self):
        """The URL of an empty schema."""
        self.execute(f"CREATE SCHEMA {(schema := f's{secrets.token_hex(6)}')}")
        return f"{self.url()}?options=-csearch_path%3D{schema}"

    def new_database(self, encoding="UTF8"):
        name = f"d{secrets.token_hex(6)}"
        self.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
        return name

    @contextmanager
    def frozen(self):
        """Its sockets stay open, and nothing answers."""
        import psutil

        server = psutil.Process(int((self.folder / "data" / "postmaster.pid").read_text().split()[0]))
        server.suspend()
        children = server.children()
        try:
            _signal_each(children, signal.SIGSTOP)
            yield
        finally:
            _signal_each([*children, server], signal.SIGCONT)

    @contextmanager
    def without_its_standby(self):
        self._wait_for_standby("lost")
        try:
            yield
        finally:
            self._wait_for_standby("")

    def _wait_for_standby(self, name):
        self.execute(f"ALTER SYSTEM SET synchronous_standby_names = '{name}'", "SELECT pg_reload_conf()")
        while self.execute("SHOW synchronous_standby_names") != [(name,)]:
            time.sleep(0.01)
        time.sleep(0.1)  # the checkpointer passes it on

    @contextmanager
    def pooler(self):
        """The port of a pgbouncer in transaction mode, which takes its two server connections in turn."""
        port = free_port()
        (self.folder / "users").write_text(f'"keepwarm" "{PASSWORD}"')
        (self.folder / "pooler.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {port}\nunix_socket_dir =\nauth_type = plain\nauth_file = users\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        with subprocess.Popen([pgbouncer(), "-q", "pooler.ini"], cwd=self.folder, user=self._user) as process:
            try:
                while process.poll() is None:
                    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                        break
                    time.sleep(0.01)
                yield port
            finally:
                process.kill()


def pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def _signal_each(processes, number):
    for process in processes:
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)
