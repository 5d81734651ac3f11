"""What LangChain's retrievers, chat models and chains return."""

import pytest

pytestmark = pytest.mark.slow


def test_a_hit_has_the_same_class_and_contents(round_trip, share_an_entry):
    from langchain_core.documents import Document
    from langchain_core.messages import AIMessage
    from langchain_core.output_parsers import StrOutputParser

    message = AIMessage("It rains.")
    text = StrOutputParser().invoke(message)
    for value in (Document("A cat sat.", metadata={"page": 1}), message, text):
        hit = round_trip(value)
        assert (hit, type(hit)) == (value, type(value))
    assert not share_an_entry(text, AIMessage("It snows.").text)
