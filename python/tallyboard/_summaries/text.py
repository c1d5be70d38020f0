"""Text."""

from tallyboard import _native


def write(log: _native.EventLog, tag: object, text: object, step: object, time: object) -> None:
    """Logs `text` under the tag that TensorBoard's text dashboard has always been given."""
    if not isinstance(tag, str):
        raise TypeError(f"a tag must be a str, not {type(tag).__name__}")
    if not isinstance(text, str):
        raise AttributeError(f"the text must be a str, not {type(text).__name__}")
    log.text(tag + "/text_summary", text, step, time)
