"""In a list of ids and scores, `slotwise replay` gives only the scores a tolerance."""

from slotwise.replay.differences import differences


def test_an_id_beside_a_score_must_be_equal():
    assert list(differences([[1000, 0.9]], [[1001, 0.9]]))
    assert not list(differences([[1000, 0.9]], [[1000, 0.901]]))
