import pytest
from support.interactions import plays, recommender, side_tables, with_daytimes


@pytest.fixture(scope="module")
def model():
    return recommender().fit(with_daytimes(plays()), side_tables=side_tables(204, 84))


@pytest.mark.parametrize("user", ["u0", "u7", "u202", "stranger"])  # u202 has only a side row
@pytest.mark.parametrize("options", [{}, {"exclude_seen": False}, {"n": 1000}])
def test_one_list_is_that_of_the_table(model, user, options):
    table = model.recommend(user, **options)
    assert len(table) >= 10
    assert model.recommend_one(user, **options) == list(
        zip(table["item"], table["score"], strict=True)
    )


def test_anything_but_one_id_is_refused(model):
    with pytest.raises(TypeError, match="one id, not a list"):
        model.recommend_one(["u0"])
    with pytest.raises(ValueError, match="the id is missing"):
        model.recommend_one(None)
    with pytest.raises(ValueError, match="n must be"):
        model.recommend_one("u0", n=0)
