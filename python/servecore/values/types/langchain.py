"""The subclass of `str` that LangChain returns as a message's text, and so from most chains."""

from typing import Any

from servecore.values.checks import library
from servecore.values.codec import Children, Codec, expect, qualified_name

_MODULE = "langchain_core.messages.base"
_NAME = b"langchain_core.TextAccessor"


def name_for(value: object) -> bytes | None:
    is_text = qualified_name(type(value)) == f"{_MODULE}.TextAccessor"
    return _NAME if is_text and not hasattr(value, "__dict__") else None


def _rebuild(children: Children) -> Any:
    return library(_MODULE).TextAccessor(*expect(children, str))


CODECS = {_NAME: Codec(lambda text: (str.__str__(text),), _rebuild)}
