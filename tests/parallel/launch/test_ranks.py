import pytest

from treadle.errors import InputError
from treadle.parallel.launch.ranks import here, over_ssh, read_hosts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_as_people_save_it_reads_like_a_list(tmp_path, encoding):
    text = "# rack 1\r\ndgx-1 slots=8 max_slots=8\r\n\r\n  me@dgx-2.example  # spare"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert read_hosts(str(tmp_path / "hosts")) == read_hosts("dgx-1, me@dgx-2.example,")


def test_a_list_longer_than_any_file_name_is_a_list():
    assert len(read_hosts(",".join(f"node{i}" for i in range(500)))) == 500


@pytest.mark.parametrize("given", ["", "a,a", "-v", "node[1-4]", "no/such/file"])
def test_a_bad_list_of_hosts_is_refused(given):
    with pytest.raises(InputError):
        read_hosts(given)


def test_settings_follow_the_command_to_other_hosts_and_tokens_do_not(monkeypatch):
    monkeypatch.setenv("NCCL_IB_HCA", "mlx5")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    ranks = over_ssh(["python"], {}, 2, ["me@a", "b"], ["ssh"], None)
    assert [rank.host for rank in ranks] == ["me@a", "me@a", "b", "b"]
    for words in ("NCCL_IB_HCA=mlx5", "TREADLE_RANK=3", "TREADLE_LOCAL_RANK=1", "TREADLE_COORDINATOR=a:"):
        assert words in str(ranks[3])
    assert "made-up" not in str(ranks[3])


def test_each_job_has_a_key_of_its_own_that_no_command_line_shows(monkeypatch):
    monkeypatch.setenv("TREADLE_JUDGE", "made-up")
    jobs = [here(["python"], {}, 2), *(over_ssh(["python"], {}, 1, ["a", "b"], ["ssh"], None) for _ in "12")]
    keys = [{rank.environment["TREADLE_JOB_KEY"] for rank in ranks} for ranks in jobs]
    assert [len(shared) for shared in keys] == [1, 1, 1]
    assert len(set.union(*keys)) == 3
    for ranks, (key,) in zip(jobs, keys, strict=True):
        assert key not in str(ranks[1])
        assert "made-up" not in " ".join(ranks[1].command)
