"""Each engine's server on a loopback port, with its telemetry off."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ENGINES = {"temporal": "temporalio", "dbos": "dbos", "prefect": "prefect"}
QUIET = {
    "DO_NOT_TRACK": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS": "false",
    "TEMPORAL_VERSION_CHECK_DISABLED": "1",
}


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def engine_server(engine, folder):
    """Gives the whole environment for a program that uses the engine."""
    port = _free_port()
    env = QUIET | {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(ROOT)}
    if engine == "dbos":
        yield env
        return
    if engine == "temporal":
        env["TEMPORAL_ADDRESS"] = f"127.0.0.1:{port}"
        command = [shutil.which("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    else:
        env |= {"PREFECT_HOME": str(folder / "prefect"), "PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        command = [sys.executable, "-m", "prefect", "server", "start", "--no-ui", "--no-services"]
        command += ["--host", "127.0.0.1"]
    with (
        open(folder / "server.log", "w") as log,
        subprocess.Popen([*command, "--port", str(port)], env=env, stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + 100
            while not _listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"{engine} did not start:\n{(folder / 'server.log').read_text()}")
                time.sleep(0.1)
            yield env
        finally:
            server.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
