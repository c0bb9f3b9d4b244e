"""Makes text from a model or a plugin safe and short enough to show."""


def printable(text: str) -> str:
    """Escape control characters, such as those that begin a terminal sequence or change the text's direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def without_middle(text: str, most: int) -> str:
    """Shorten a text by cutting out its middle, since a question and an answer tend to come last."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"
