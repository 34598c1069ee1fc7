from typing import Annotated

import pytest
from pydantic import Field

from toolrt import tool


def documented(docstring):
    def find(city: str):
        pass

    find.__doc__ = docstring
    made = tool(find)
    return made.description, made.json_schema["properties"]["city"].get("description")


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city: Where.\n\nReturns:\n    A list.",
        "Args:\n    city (str): Where.",
        "Parameters\n----------\ncity : str\n    Where.",
        ":param city: Where.\n:raises KeyError: Never.",
        "@param city: Where.",
        "Keyword Args:\n    city: Where.",
        "Args:\n    town: Other.\n\nKeyword Arguments:\n    city: Where.",
        "Keyword Args:\n    city: Where.\n\nArgs:\n    town: Other.",
        "Parameters\n---\nto : str\n    Other.\n\nOther Parameters\n-----\ncity : str\n    Where.",
        "Args:\n    - city: Where.",
        "Args:\n    `city`: Where.",
        "Parameters\n----------\ntown, city : str\n    Where.",
    ],
)
def test_each_style(section):
    assert documented(f"Find it.\n\nSlowly.\n\n{section}") == ("Find it.\n\nSlowly.", "Where.")


@pytest.mark.parametrize(
    "text",
    [
        "",
        "Find it.\n\nUse when:\n- asked\n- told: twice",
        "Find it.\n\nArgs:\n    city - where",
        "Find it.\n\nArgs:\ncity: Where.",
        "Find it.\n\nNote:\n    Never call it twice.",
        "Find it.\n\nExamples:\n    find('Oslo')",
    ],
)
def test_prose_is_kept_whole(text):
    assert documented(text) == (text, None)


@pytest.mark.parametrize(
    "advice", ["Never call it twice.", "Note:\n    Never call it twice.", "Warning:\n    Costly."]
)
def test_advice_after_the_parameters_is_kept(advice):
    docstring = f"Find it.\n\nArgs:\n    city: Where.\n\n{advice}"
    assert documented(docstring) == (f"Find it.\n\n{advice}", "Where.")


@pytest.mark.parametrize(
    ("docstring", "description"),
    [
        ("Args:\n        city: Where.\n    ", ""),
        ("\n    Args:\n        city: Where.\n    ", ""),
        ("Args:\n        town: Of\n            birth.\n        city: Where.", ""),
        ("Args:\n        city: Where.\n\n    Returns:\n        A list.\n    ", ""),
        ("Args:\n    city: Where.\n\n    Note: costly.", "Note: costly."),
    ],
)
def test_a_docstring_may_open_with_its_parameters(docstring, description):
    assert documented(docstring) == (description, "Where.")


def test_what_is_explicit_wins():
    @tool(description="Given.")
    def find(
        a: Annotated[int, Field(description="Field.")], b: Annotated[int, "Note."], c: int = 0
    ):
        """Written.

        Args:
            a: Docstring.
            b: Docstring.
            c: Docstring.
        """

    described = [each["description"] for each in find.json_schema["properties"].values()]
    assert (find.description, described) == ("Given.", ["Field.", "Note.", "Docstring."])
