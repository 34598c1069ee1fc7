"""The two ways in which a request gets no answer. An answer that is an error is an `MCPError`."""


class NotTaken(Exception):
    """The server certainly did not act on the request. The message says why.

    Attributes:
        resend: The cause has been dealt with, so sending it again at once can succeed.
    """

    def __init__(self, reason: str, *, resend: bool = False) -> None:
        super().__init__(reason)
        self.resend = resend


class Lost(Exception):
    """The server may have acted on the request. The message says what became of the answer."""
