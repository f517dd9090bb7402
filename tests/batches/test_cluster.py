"""On real Dask workers, over loopback."""

import os
import signal
import socket

import distributed
import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import graphferry as gf
from graphferry import ops
from graphferry.api.array_files import write_npz
from graphferry.batches import cluster as module
from graphferry.cli import main
from graphferry.graph import OPS

X = np.arange(300, dtype=np.float32).reshape(100, 3)


def traced(function=lambda x: {"y": ops.cumsum(x, 1) * 2}):
    return gf.trace(function, x=gf.TensorType("float32", (None, 3)))


@pytest.fixture(scope="module")
def client():
    with module.local_cluster(2) as cluster, distributed.Client(cluster) as client:
        yield client


def assert_as_single_run(path):
    write_npz(single := path.with_name("single.npz"), traced().run({"x": X}))
    assert path.read_bytes() == single.read_bytes()


def test_a_local_cluster_listens_only_on_loopback(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [s for p in processes for s in p.net_connections() if s.status == psutil.CONN_LISTEN]
    assert {s.laddr.ip for s in sockets} == {"127.0.0.1"}
    assert not hasattr(client.cluster.scheduler, "bokeh_application")


def test_work_in_flight_is_bounded_and_workers_need_no_files(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The workers stay where they are, and cannot find x.npy.
    np.save("x.npy", X)
    traced().save("m.ferry")
    ahead, submit = [], distributed.Client.submit

    def counting(*args, **options):
        ahead.append(len(ahead) - len(list(tmp_path.glob("*parts/[!.]*"))))
        return submit(*args, **options)

    monkeypatch.setattr(distributed.Client, "submit", counting)
    line = f"run m.ferry --input x.npy --batch-size 4 -o out.npz --scheduler {client.scheduler.address}"
    assert CliRunner().invoke(main, line.split()).exit_code == 0
    assert_as_single_run(tmp_path / "out.npz")
    assert len(ahead) == 25 and max(ahead) < 4
    assert not any("graphferry" in name for name in client.cluster.scheduler.worker_plugins)


def test_the_model_does_not_travel_with_each_part(client, tmp_path, monkeypatch):
    pickled, reduce = [], gf.Model.__reduce__
    monkeypatch.setattr(gf.Model, "__reduce__", lambda m: pickled.append(m) or reduce(m))
    gf.run_batches(traced(), X, tmp_path / "y.npz", 20, scheduler=client.scheduler.address)
    assert len(pickled) == 1


def test_an_error_on_a_worker_names_the_rows(client, tmp_path):
    model = traced(lambda x: ops.gather(np.arange(150), ops.cast(x, "int32")))
    with pytest.raises(gf.GraphFerryError, match=r"rows 50 to 99 of the input: .*index 150"):
        gf.run_batches(model, X, tmp_path / "y.npz", 50, scheduler=client.scheduler.address)


def test_an_op_that_the_workers_lack_is_named(client, tmp_path, monkeypatch):
    op = gf.composite("only_here", is_registered=False)(lambda x, /: -x)
    monkeypatch.setitem(OPS, op.name, op)
    with pytest.raises(gf.GraphFerryError, match=r"cluster cannot load the model(?s:.*)only_here"):
        gf.run_batches(
            traced(lambda x: op(x)), X, tmp_path / "y.npz", 50, scheduler=client.scheduler.address
        )


def test_a_worker_that_ends_mid_job_loses_nothing(client, tmp_path):
    victims = list(client.run(os.getpid).values())[:1]

    def end_one(done, total):
        if done >= 20 and victims:
            os.kill(victims.pop(), signal.SIGKILL)

    address = client.scheduler.address
    gf.run_batches(traced(), X, tmp_path / "y.npz", 2, scheduler=address, progress=end_one)
    assert not victims
    assert_as_single_run(tmp_path / "y.npz")


def test_workers_of_its_own(tmp_path):
    gf.run_batches(traced(), X, tmp_path / "y.npz", 30, workers=1)
    assert_as_single_run(tmp_path / "y.npz")


def test_a_scheduler_that_does_not_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(gf.GraphFerryError, match="cannot reach a Dask scheduler"):
            gf.run_batches(traced(), X, tmp_path / "y.npz", 30, scheduler=address)
    assert not list(tmp_path.iterdir())


def test_a_worker_checks_that_indices_stay_in_their_rows(client, tmp_path):
    def picked(x):
        return x[ops.arange(0, ops.size_of(x, 0), 1) - ops.cast(x > 6, "int64")]

    model = gf.trace(picked, x=gf.TensorType("float32", [None]))
    rows, address = np.arange(8, dtype=np.float32), client.scheduler.address
    with pytest.raises(gf.GraphFerryError, match=r"rows 4 to 7 .* reaches another row"):
        gf.run_batches(model, rows, tmp_path / "y.npz", 4, scheduler=address)
