from hypothesis import given
from hypothesis import strategies as st

from immo.societies.voting import count_votes, tally

OPTIONS = ("cat", "dog", "bird")


def test_the_most_votes_win():
    votes = count_votes(["dog", "cat", "cat"], OPTIONS)
    assert votes.to_json() == {"counts": {"cat": 2, "dog": 1}, "abstentions": 0, "winner": "cat"}


def test_a_tie_goes_to_the_option_whose_first_vote_came_earliest():
    assert count_votes(["bird", "dog", "cat", "cat", "dog"], OPTIONS).winner == "dog"


def test_an_unreadable_vote_is_a_counted_abstention():
    votes = count_votes(["Based on nothing", "", "cat or dog", "bird"], OPTIONS)
    assert (votes.counts, votes.abstentions) == ({"bird": 1}, 3)


def test_nobody_wins_if_everybody_abstains():
    assert count_votes(["?", "?"], OPTIONS).to_json() == {"counts": {}, "abstentions": 2, "winner": None}


def test_without_options_replies_that_read_alike_agree():
    votes = count_votes(["a van", "Red  bus.", " ", "red bus"])
    assert (votes.counts, votes.abstentions, votes.winner) == ({"Red  bus.": 2, "a van": 1}, 1, "Red  bus.")


@given(st.lists(st.sampled_from([*OPTIONS, None])))
def test_every_ballot_counts_once_and_the_ranking_follows_the_rule(ballots):
    votes = tally(ballots)
    assert sum(votes.counts.values()) + votes.abstentions == len(ballots)
    cast = {ballot for ballot in ballots if ballot}
    assert list(votes.counts) == sorted(
        cast, key=lambda option: (-ballots.count(option), ballots.index(option))
    )
