"""The reference's process: it ends with its parent, and a crash costs one set of inputs."""

import signal
import subprocess
import sys
import time

import psutil
import pytest

import graphferry as gf
from tests.parity.models import onnx_model, saved

FAKE = """
import os, pathlib, time, types
__version__ = "0"
GraphOptimizationLevel = types.SimpleNamespace(ORT_DISABLE_ALL=0)
SessionOptions = types.SimpleNamespace
set_default_logger_severity = lambda level: None
disable_telemetry_events = lambda: None

class InferenceSession:
    def __init__(self, *args, **options):
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

    def run(self, outputs, feeds):
        {action}
        return [-feeds["x"] for _ in outputs]
"""


@pytest.fixture
def fake_runtime(tmp_path, monkeypatch):
    def install(action):
        (tmp_path / "onnxruntime.py").write_text(FAKE.format(action=action))
        monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        return saved(onnx_model("(float[n,3] x) => (y) { y = Neg(x) }"), tmp_path / "m.onnx")

    return install


def test_a_crash_on_one_set_leaves_the_others(fake_runtime):
    report = gf.verify(fake_runtime("len(feeds['x']) == 2 and os.abort()"))
    assert report.ok and "1 set of inputs left out" in report.warnings[0]
    assert "crashed" in report.warnings[0]


@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGKILL"])
def test_the_worker_ends_with_its_parent(name, fake_runtime, tmp_path, monkeypatch):
    marker, scratch = tmp_path / "running", tmp_path / "scratch"
    path = fake_runtime(f"pathlib.Path({str(marker)!r}).touch(); time.sleep(600)")
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    with subprocess.Popen([sys.executable, "-m", "graphferry", "verify", path]) as parent:
        while not marker.exists() and parent.poll() is None:
            time.sleep(0.05)
        (worker,) = psutil.Process(parent.pid).children()
        parent.send_signal(getattr(signal, name))
    deadline = time.monotonic() + 60
    while is_alive(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(worker) and not list(scratch.iterdir())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
