"""Text that a model or a plugin may have written, made fit to show."""


def printable(text: str) -> str:
    """Control characters, such as those that begin an escape sequence or turn the direction, are spelt out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def without_middle(text: str, most: int) -> str:
    """Both ends stay: a question and an answer tend to come last."""
    if len(text) <= most:
        return text
    half = most // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters left out ...] {text[-half:]}"
