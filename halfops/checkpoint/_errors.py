"""What the command says when it cannot go on."""


class CheckpointError(Exception):
    """Its message is one line, which names a file and a cause."""


def printable(text: object) -> str:
    """Spells out line breaks, terminal escapes and the like, which a name in a file may hold."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def reason(error: BaseException) -> str:
    return getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
