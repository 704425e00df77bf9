"""Every kind of encoder answers the whole `Encoder` protocol, and consistently."""

from typing import get_protocol_members

import numpy as np
import pytest
from support import zoo

from fieldwise.encoding.encoder import Encoder, as_growable

CASES = ["fm table", "hashed table", "fm crosses", "fm dense", "ffm libffm", "libffm"]


@pytest.fixture(params=CASES)
def encoder(request):
    return zoo.case(request.param).estimator._fitted.model.encoder


def test_no_member_is_missing(encoder):
    assert [name for name in get_protocol_members(Encoder) if not hasattr(encoder, name)] == []


def test_naming_some_features_equals_naming_all(encoder):
    names = encoder.feature_names()
    features = np.random.default_rng(0).integers(encoder.n_features, size=30)
    assert len(names) == encoder.n_features
    assert encoder.feature_names(features) == [names[feature] for feature in features]


def test_each_feature_has_a_label_a_source_and_a_scaling(encoder):
    for field, name in enumerate(encoder.field_names):
        assert len(encoder.feature_labels(name)) == np.count_nonzero(encoder.fields == field)
    columns, sources = encoder.feature_sources()
    assert set(sources) == set(range(len(columns)))
    assert len(sources) == len(encoder.centres) == len(encoder.multipliers) == encoder.n_features
    assert encoder.centred.tolist() == np.flatnonzero(encoder.centres).tolist()
    assert len(encoder.offsets) - 1 == len(encoder.column_encoders)


def test_a_growable_encoder_has_the_same_features(encoder):
    assert as_growable(encoder).feature_names() == encoder.feature_names()
