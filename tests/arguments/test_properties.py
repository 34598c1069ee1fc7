import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.arguments.fuzz import SEEDS, check
from tests.arguments.helpers import same
from toolrt._arguments import InvalidArguments, identity
from toolrt._arguments.parse import parse_object

keys = st.sampled_from(["a", "b", "c", "kind", "confirm_duplicate", "", ":"])
words = st.sampled_from(["leaf", "branch", "true", "NaN", "1", "1.0", "[]", "{}", '":', "\u2028"])
scalars = st.none() | st.booleans() | st.integers(-2, 2) | st.floats() | words


def extend(values):
    return st.lists(values, max_size=3) | st.dictionaries(keys, values) | values.map(json.dumps)


objects = st.dictionaries(keys, st.recursive(scalars, extend, max_leaves=8), max_size=3)
members = st.lists(st.tuples(keys, scalars.map(json.dumps) | st.just("1e999")), max_size=4)


def written(members):
    return "{" + ",".join(f'"{key}":{value}' for key, value in members) + "}"


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(SEEDS))
    start = draw(st.integers(0, len(text)))
    patch = draw(st.text(st.characters(exclude_categories=()), max_size=2) | words)
    return text[:start] + patch + text[start + draw(st.integers(0, 8)) :]


@settings(max_examples=500)
@given(objects | objects.map(json.dumps) | damaged() | st.binary() | members.map(written))
def test_nothing_escapes_and_what_is_accepted_meets_the_schema(arguments):
    check(arguments)


@settings(max_examples=300)
@given(members)
def test_an_object_is_read_exactly_when_it_has_one_meaning(members):
    clear = len(set(members)) == len(dict(members))
    finite = not any(value in ("NaN", "Infinity", "-Infinity", "1e999") for _, value in members)
    if clear and finite:
        assert same(parse_object(written(members))[0], json.loads(written(members)))
    else:
        with pytest.raises(InvalidArguments):
            parse_object(written(members))


plain_text = st.text("ab'\"\\\n\t,]} é") | st.sampled_from(["True", "None"])
plain_data = st.recursive(
    st.none() | st.booleans() | st.integers() | plain_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(plain_text, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(plain_text, plain_data, min_size=1, max_size=3), st.data())
def test_loose_text_is_read_as_meant_and_never_completed(meant, data):
    for text in repr(meant), json.dumps(meant)[:-1] + ",}":
        assert same(parse_object(text)[0], meant)
        with pytest.raises(InvalidArguments):
            parse_object(text[: data.draw(st.integers(1, len(text) - 1))])


@given(st.lists(st.dictionaries(keys, st.lists(words | st.booleans() | st.integers(0, 1)))))
def test_identities_are_equal_exactly_when_objects_are(objects):
    canonical = {json.dumps(each, sort_keys=True) for each in objects}
    assert len({identity(json.dumps(each)) for each in objects}) == len(canonical)
