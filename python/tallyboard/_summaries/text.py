"""Text."""

from typing import Any

from tallyboard._errors import refused
from tallyboard._summaries.call import Call


def write(call: Call, text: Any) -> None:
    """Logs `text` under `<tag>/text_summary`, as the originals do."""
    if not isinstance(call.label, str):
        raise refused(TypeError(f"a tag must be a str, not {type(call.label).__name__}"))
    if not isinstance(text, str):
        if not hasattr(text, "encode"):
            raise refused(AttributeError(f"the text must be a str, not {type(text).__name__}"))
        text = text.encode(encoding="utf_8").decode()  # Such as a `UserString`.
    call.log.ready().text(call.tag + "/text_summary", text, call.step, call.time)
