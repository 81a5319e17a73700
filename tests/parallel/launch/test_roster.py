import itertools
import random

from treadle.parallel.launch.roster import STRIKES, Roster

HOSTS = list("abcd")


def test_a_spare_takes_the_place_of_a_host_that_failed_once():
    roster = Roster(HOSTS, 3, 3)
    assert roster.choose(HOSTS) == list("abc")
    roster.blame("b")
    assert roster.choose(HOSTS) == list("acd")


def test_without_a_spare_a_host_is_left_out_when_it_keeps_failing_unless_the_job_needs_it():
    roster = Roster(HOSTS, 3, 4)
    roster.blame("b")
    assert roster.choose(HOSTS) == HOSTS
    roster.blame("b")
    assert roster.choose(HOSTS) == list("acd")
    assert roster.choose("abc") == list("abc")
    assert roster.choose("ab") == []


def test_the_choice_is_the_best_of_all_sets_of_hosts():
    for seed in range(300):
        chance, hosts = random.Random(seed), list("abcdef")
        roster = Roster(hosts, 1, 6)
        roster.counts = set(chance.sample(range(1, 7), 2))
        roster.strikes.update(chance.choices(hosts, k=chance.randrange(9)))
        answering = chance.sample(hosts, chance.randint(0, 6))

        def merit(chosen, strikes=roster.strikes):
            failing = sum(strikes[host] >= STRIKES for host in chosen)
            return -failing, len(chosen), -sum(strikes[host] for host in chosen)

        sets = [chosen for n in roster.counts for chosen in itertools.combinations(answering, n)]
        chosen = roster.choose(answering)
        assert chosen == sorted(set(chosen) & set(answering))
        assert merit(chosen) == max(map(merit, sets), default=merit([]))
