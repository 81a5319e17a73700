"""Real jobs of several processes."""

import inspect
import socket

import jax
import pytest
from jobs import results, run_ranks
from soaks import in_ci

from treadle.errors import InputError
from treadle.parallel.cluster import notes
from treadle.parallel.cluster.start import join, simulate_devices, start


def test_determinism_that_comes_too_late_for_several_gpus_is_refused(monkeypatch):
    assert jax.device_count() > 1
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.delenv("NCCL_ALGO", raising=False)
    with pytest.raises(InputError, match="NCCL_ALGO=Ring"):
        start(deterministic=True)


def test_simulating_devices_too_late_is_explained_unless_nothing_would_change():
    simulate_devices(jax.local_device_count())
    with pytest.raises(InputError, match="Restart Python"):
        simulate_devices(3)


def test_a_rank_that_is_told_of_no_coordinator_is_refused_rather_than_run_alone(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="TREADLE_COORDINATOR"):
        join()


def test_a_job_reduces_over_loopback_alone_despite_a_proxy_and_whatever_file_calls_it():
    code = """
        start()
        import jax, psutil
        from jax.experimental import multihost_utils
        call = "multihost_utils.process_allgather(jax.numpy.array(rank + 1)).sum()"
        total = eval(compile(call, f"cell-of-kernel-{rank}.py", "eval"))
        sockets = {c.laddr.ip.removeprefix("::ffff:") for c in psutil.Process().net_connections()}
        print("RESULT", total, sockets, group.once(lambda: rank), flush=True)
    """
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        proxy = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        env = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "", "NO_PROXY": ""}
        assert results(run_ranks(code, env=env)) == ["3 {'127.0.0.1'} 0"] * 2


def test_a_signal_to_one_rank_stops_all_at_one_step_however_far_apart_they_run():
    code = """
        start()
        stops = []
        for signalled in range(3):
            group.barrier()
            with StopRequest() as stop:
                step = 0
                while not stop.reached(step := step + 1):
                    time.sleep(0.005 * (1 + rank))
                    if rank == signalled and step == 10:
                        os.kill(os.getpid(), signal.SIGTERM)
            stops.append((step, stop.signal.name))
        print("RESULT", stops, flush=True)
    """
    first, *others = results(run_ranks(code, 3))
    assert first.count("SIGTERM") == 3
    assert others == [first, first]


def test_ranks_that_differ_all_exit_2_and_rank_0_names_the_rank_and_key():
    done = run_ranks("start(); group.agree({'seed': 0, 'optim': {'lr': rank}})")
    assert [rank.returncode for rank in done] == [2, 2]
    assert "optim.lr: 0 on rank 0, 1 on rank 1" in done[0].stderr
    assert "seed" not in done[0].stderr
    assert "Error" not in done[1].stderr


@pytest.mark.slow
def test_one_ranks_exception_ends_the_others_and_rank_0_shows_it():
    done = run_ranks("start(); 1 / (1 - rank); group.barrier()", env={notes.LISTENING: "1"})
    assert [rank.returncode for rank in done] == [1, 1]
    assert '{"suspects": [1]}' in done[0].stderr
    assert "On rank 1" in done[0].stderr
    assert "ZeroDivisionError" in done[0].stderr


@pytest.mark.slow
def test_corruption_that_every_rank_raises_points_to_the_hosts_that_it_names():
    code = """
        import socket
        from treadle.errors import Corrupted
        socket.gethostname = lambda: f"host{rank}"
        start()
        def compare():
            raise Corrupted("A bit differs.", ["host1"])
        group.once(compare)
    """
    done = run_ranks(code, env={notes.LISTENING: "1"})
    assert [(rank.returncode, '{"suspects": [1]}' in rank.stderr) for rank in done] == [(1, True)] * 2


@pytest.mark.soak
def test_a_rank_with_fewer_devices_is_named_as_unfit():
    code = "import jax; jax.config.update('jax_num_cpu_devices', 2 - (rank == 0)); start()"
    done = run_ranks(code, env={notes.LISTENING: "1"})
    assert [(rank.returncode, '{"unfit": [0]}' in rank.stderr) for rank in done] == [(2, True)] * 2


@pytest.mark.soak
def test_the_survivor_of_a_step_holds_neither_the_old_state_nor_the_new():
    """It is why nothing is saved when a rank dies. If JAX changes this, a save may become possible."""
    code = """
        start()
        import jax, numpy as np
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        mesh = Mesh(jax.devices(), ["data"])
        def ones(*axes):
            sharding = NamedSharding(mesh, PartitionSpec(*axes))
            return jax.make_array_from_callback((8,), sharding, lambda at: np.ones(8, np.float32)[at])
        step = jax.jit(lambda state, batch: state + batch.sum(), donate_argnums=0)
        old = step(step(ones(), ones("data")), ones("data")).block_until_ready()
        group.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            new = np.asarray(step(old, ones("data")).addressable_data(0))
        except Exception:
            new = None
        try:
            old = np.asarray(old.addressable_data(0))
        except Exception:
            old = None
        print("RESULT", old, new, flush=True)
        os._exit(0)
    """
    assert results(run_ranks(code, wait_for=[0])) == ["None None"]


@pytest.mark.slow
def test_a_stuck_rank_is_named_with_its_stack_and_a_slow_compile_is_not():
    code = """
        start()
        def stuck_here():
            time.sleep(1000)
        with Watchdog(ClusterConfig(hang_timeout=2)) as watchdog:
            with watchdog.patient("compiling"):
                time.sleep(4 * (rank == 0))
            for step in range(9):
                if (rank, step) == (1, 5):
                    stuck_here()
                watchdog.beat()
                group.barrier()
    """
    done = run_ranks(code)
    assert [rank.returncode for rank in done] == [1, 1]
    assert "Furthest behind: rank 1." in done[0].stderr
    assert "in stuck_here" in done[1].stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "kind"), in_ci([(1, "SIGKILL"), (0, "SIGKILL"), (1, "SIGSTOP"), (0, "SIGSTOP")], 1, 2)
)
def test_the_survivor_of_a_dead_or_frozen_rank_exits_by_itself_with_its_stack(victim, kind):
    code = f"""
        start(ClusterConfig(heartbeat_timeout=3))
        group.barrier()
        if rank == {victim}:
            os.kill(os.getpid(), signal.{kind})
        time.sleep(1000)
    """
    (survivor,) = run_ranks(code, wait_for=[1 - victim])
    assert survivor.returncode not in (0, 75)
    assert 'File "<string>"' in survivor.stderr
    if victim:
        assert "heartbeats):\n1" in survivor.stderr


@pytest.mark.slow
def test_a_users_own_initialize_is_respected():
    code = """
        import jax
        jax.distributed.initialize(os.environ["TREADLE_COORDINATOR"], 2, rank,
                                   coordinator_bind_address=os.environ["TREADLE_COORDINATOR"])
        start()
        print("RESULT", group.gather(rank), flush=True)
        jax.distributed.shutdown()
    """
    assert results(run_ranks(code)) == ["[0, 1]"] * 2


@pytest.mark.slow
def test_the_coordinator_speaks_mutual_tls_where_jax_has_it():
    done = run_ranks("""
        import socket
        from treadle.parallel.cluster import tls
        from treadle.parallel.cluster.environment import detect, split_address
        start()

        def greets(own_key):
            context = tls.Credentials(own_key).context(server=False)
            context.load_verify_locations(tls.Credentials(os.environ[tls.KEY]).authority)
            context.set_alpn_protocols(["h2"])
            try:
                with socket.create_connection(split_address(detect().coordinator), 20) as plain:
                    return bool(context.wrap_socket(plain).recv(1))  # HTTP/2 begins with its settings.
            except OSError:
                return False

        print("RESULT", greets(os.environ[tls.KEY]), greets("b" * 64), group.gather(rank))
    """)
    has_tls = "mtls_cert_file" in inspect.signature(jax.distributed.initialize).parameters
    assert results(done) == [f"{has_tls} False [0, 1]"] * 2
