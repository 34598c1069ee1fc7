"""The model gets all of the data that has a form."""

import array
import dataclasses
import ipaddress
import json
import sqlite3
from collections import UserString, deque
from contextlib import closing
from typing import Any
from xml.etree import ElementTree

import pytest
from pydantic import BaseModel, Field, SecretStr, field_serializer

from toolrt import Image, ToolResult, tool

np = pytest.importorskip("numpy")
pd = pytest.importorskip("pandas")
sqlalchemy = pytest.importorskip("sqlalchemy")

PNG = Image(b"\x89PNG", "image/png")
OBJECT = "[object: not available as text]"
BYTES = "[bytes: not available as text]"
JOIN = "select 1 as id, 'Oslo' as city, 2 as id"


@pytest.fixture
def sent(start):
    """What the model reads for a value. The stored form must hold the same."""

    async def sent(value):
        async def give():
            return value

        result = await (await start(tool(give))).call("give")
        assert (result.status, result.output is value) == ("ok", True)
        data = json.loads(result.content.encode())
        assert ToolResult.from_json(result.to_json()).output == data
        return data

    return sent


SALES = pd.DataFrame({"city": ["Oslo", "Rome", "Oslo"], "n": [1, 2, 3]})
GAPS = pd.DataFrame(
    {"at": pd.to_datetime(["2020-01-02", None]), "n": pd.array([None, 2], dtype="Int64")}
)
GAPS_AS_DATA = [{"at": "2020-01-02T00:00:00", "n": None}, {"at": None, "n": 2}]


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"id": "A-17", "items": np.int64(3)}, {"id": "A-17", "items": 3}),
        ([np.bool_(True), np.float32(0.5), np.float32("nan")], [True, 0.5, "NaN"]),
        ({np.int64(1): np.arange(4).reshape(2, 2)}, {"1": [[0, 1], [2, 3]]}),
        (np.array(["2020-01-02"], dtype="datetime64[ns]"), ["2020-01-02T00:00:00.000000000"]),
        (np.longdouble(1.5), "1.5"),
        (SALES.head(1), [{"city": "Oslo", "n": 1}]),
        (SALES.tail(1), [{"index": 2, "city": "Oslo", "n": 3}]),
        (SALES.groupby("city").sum(), [{"city": "Oslo", "n": 4}, {"city": "Rome", "n": 2}]),
        (SALES["n"], [1, 2, 3]),
        (SALES.set_index("city")["n"], {"Oslo": 1, "Rome": 2, "Oslo (2)": 3}),
        (SALES.groupby(["city", "n"]).size().head(1), {"Oslo,1": 1}),
        (SALES.columns, ["city", "n"]),
        (SALES["city"].unique(), ["Oslo", "Rome"]),
        (GAPS, GAPS_AS_DATA),
        (GAPS.groupby(GAPS["at"].dt.to_period("M")).size(), {"2020-01": 1}),
        (pd.cut(SALES["n"], [0, 5]).value_counts(), {"(0, 5]": 3}),
        (GAPS.astype({"at": "datetime64[s]"}).dtypes, {"at": "datetime64[s]", "n": "Int64"}),
        (np.array([(1, 0.5)], dtype=[("id", "i4"), ("x", "f4")]), [{"id": 1, "x": 0.5}]),
        ([UserString("Oslo")], ["Oslo"]),
        (GAPS.to_dict("records"), GAPS_AS_DATA),
        ({"pages": range(3)}, {"pages": [0, 1, 2]}),
        ([range(10**30)], [f"range(0, {10**30})"]),
        ([{"a": 1}.keys(), {"a": 1}.values(), {"a": 1}.items()], [["a"], [1], [["a", 1]]]),
        ([deque([1]), array.array("i", [2])], [[1], [2]]),
        (ipaddress.ip_network("::/0"), "::/0"),
        ({"caf\udce9": ["\ud800 ø"]}, {"caf\\udce9": ["\\ud800 ø"]}),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_data_reaches_the_model(sent, caplog, value, data):
    assert await sent(value) == data
    assert caplog.text == ""


async def test_database_rows_keep_every_column(sent):
    row = {"id": 1, "city": "Oslo", "id (2)": 2}
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        assert await sent(db.execute(JOIN).fetchall()) == [row]
    engine = sqlalchemy.create_engine("sqlite://")
    with engine.connect() as db:
        assert await sent(db.execute(sqlalchemy.text(JOIN)).all()) == [row]
        assert await sent(db.execute(sqlalchemy.text("select 1 a")).mappings().all()) == [{"a": 1}]
    engine.dispose()


class Account(BaseModel):
    name: str = Field(serialization_alias="Name")
    key: SecretStr = SecretStr("hunter2")
    pin: int = Field(1234, exclude=True)
    card: str = "4242 4242"
    extra: Any = None

    @field_serializer("card", when_used="json")
    def last_digits(self, card):
        return card[-2:]


@dataclasses.dataclass
class Upload:
    size: int
    body: Any


def circular():
    loop = [1]
    loop += [loop, loop]
    return loop


ACCOUNT = {"Name": "Ada", "key": "**********", "card": "42"}


@pytest.mark.parametrize(
    ("value", "data"),
    [
        ({"id": 7, "deep": [object(), 1]}, {"id": 7, "deep": [OBJECT, 1]}),
        ({"id": 7, "blob": b"\xff"}, {"id": 7, "blob": BYTES}),
        (circular(), [1, *["[list: not available as text]"] * 2]),
        (Upload(1, [b"\xff", 2]), {"size": 1, "body": [BYTES, 2]}),
        (Account(name="Ada", extra=[object(), 2]), ACCOUNT | {"extra": [OBJECT, 2]}),
        (Account(name="Ada", extra=b"\xff"), ACCOUNT | {"extra": BYTES}),
    ],
)
async def test_only_what_has_no_form_is_replaced(sent, caplog, value, data):
    assert await sent(value) == data
    assert "cannot be serialised" in caplog.text


async def test_what_is_nested_too_deep_is_replaced(sent):
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert (await sent({"id": 7, "deep": deep}))["id"] == 7


async def test_media_beside_a_value_with_no_form_are_attached_once(start):
    async def give():
        return [PNG, Upload(1, [PNG, b"\xff"]), Account(name="Ada", extra=PNG)]

    assert (await (await start(tool(give))).call("give")).parts == (PNG,) * 3


async def test_what_has_keys_but_is_no_mapping_does_not_pass_for_an_empty_one(sent):
    city = ElementTree.fromstring("<city>Oslo</city>")
    assert await sent([city]) == ["[Element: not available as text]"]
