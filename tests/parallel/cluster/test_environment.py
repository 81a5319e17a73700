import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.parallel.cluster.environment import Launch, detect, split_address

SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "25",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "3",
    "SLURM_NTASKS": "28",
    "SLURM_STEP_NUM_TASKS": "28",
    "SLURM_STEP_TASKS_PER_NODE": "8(x3),4",
    "SLURM_STEP_NODELIST": "dgx[007-009],spare",
}
MPIRUN = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "1531576321",
    "OMPI_MCA_orte_hnp_uri": "1531576320.0;tcp://127.0.0.1,192.0.2.1,192.0.2.9:34911",
}


def host(job):
    return split_address(job.coordinator)[0]


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"},  # A batch script, without srun.
        {"RANK": "captain"},
    ],
)
def test_a_process_that_no_launcher_started_is_alone(env):
    assert detect(env) == Launch()


def test_srun_gives_the_rank_and_its_own_nodes_share():
    job = detect(SRUN)
    assert (job.rank, job.size, job.local_rank, job.local_size, job.launcher) == (25, 28, 1, 4, "slurm")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("a,b", "a"), ("dgx[007-009],b", "dgx007"), ("n[3,5-9]", "n3"), ("r[1-2]-n[04,07]-ib", "r1-n04-ib")],
)
def test_slurms_coordinator_is_the_first_node(nodes, first):
    assert host(detect(SRUN | {"SLURM_STEP_NODELIST": nodes})) == first


def test_two_steps_of_a_slurm_job_use_different_ports():
    assert detect(SRUN).coordinator != detect(SRUN | {"SLURM_STEP_ID": "1"}).coordinator


def test_mpirun_inside_slurm_wins_and_coordinates_on_its_own_host():
    job = detect(SRUN | MPIRUN)
    assert (job.rank, job.size, job.launcher, host(job)) == (3, 4, "mpirun", "192.0.2.1")


def test_ranks_on_one_host_stay_on_loopback():
    assert host(detect(MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"})) == "127.0.0.1"


@pytest.mark.parametrize(
    ("env", "coordinator"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "MASTER_PORT": "99"}, "a:99"),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "::1"}, "[::1]:29500"),
        ({"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "TORCHELASTIC_RUN_ID": "x"}, "a:29501"),
        ({"JAX_PROCESS_ID": "1", "JAX_NUM_PROCESSES": "2", "JAX_COORDINATOR_ADDRESS": "a:99"}, "a:99"),
    ],
)
def test_the_usual_variables_describe_a_job(env, coordinator):
    assert detect(env) == Launch(1, 2, 0, 1, coordinator, "explicit")


@pytest.mark.parametrize(
    ("env", "words"),
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "RANK=2 must be below"),
        ({"RANK": "-1", "WORLD_SIZE": "2"}, "not a whole number"),
        ({"WORLD_SIZE": "2", "MASTER_ADDR": "a"}, "RANK is not"),
        ({"RANK": "1", "WORLD_SIZE": "2", "TREADLE_COORDINATOR": "node1"}, "not HOST:PORT"),
    ],
)
def test_a_half_described_job_is_refused_rather_than_run_alone(env, words):
    with pytest.raises(InputError, match=words):
        detect(env)


@given(st.integers(2, 5000), st.data())
def test_a_job_survives_its_own_variables(size, data):
    rank = data.draw(st.integers(0, size - 1))
    job = Launch(rank, size, rank % 2, 2, f"node-1.example:{size}", "treadle")
    assert detect(SRUN | job.variables()) == job
