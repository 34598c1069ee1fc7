"""What the open sessions with one tenant and id share: calls in flight, and a mailbox."""

from toolrt._arguments import InvalidArguments, as_text, identity
from toolrt._call import Call
from toolrt._delivery.mailbox import Mailbox
from toolrt._names import portable_name
from toolrt._request import Arguments


class Namesakes:
    """Several calls in flight under one id, as some providers make them."""

    __slots__ = ("by_request", "requests")

    def __init__(self) -> None:
        self.requests: dict[Call, tuple[str, str]] = {}
        self.by_request: dict[tuple[str, str], Call] = {}

    def add(self, call: Call) -> None:
        self.requests[call] = request = portable_name(call.name), identity(call.text)
        self.by_request.setdefault(request, call)

    def remove(self, call: Call) -> None:
        request = self.requests.pop(call)
        if self.by_request.get(request) is call:
            del self.by_request[request]


class Conversation:
    __slots__ = ("by_id", "calls", "key", "mailbox", "openers")

    def __init__(self, key: tuple[str | None, str | None]) -> None:
        self.key = key  # Tenant and id.
        self.openers = 0
        self.calls: dict[Call, None] = {}  # Admitted and not concluded, oldest first.
        # The same calls. Arguments are compared only once an id comes a second time.
        self.by_id: dict[str, Call | Namesakes] = {}
        self.mailbox = Mailbox(key)

    def add(self, call: Call) -> None:
        self.calls[call] = None
        if self.by_id.setdefault(call.id, call) is not call:
            self._namesakes(call.id).add(call)

    def remove(self, call: Call) -> bool:
        """False if the call was never in flight."""
        if self.calls.pop(call, True):
            return False
        entry = self.by_id.pop(call.id)
        if entry is not call and isinstance(entry, Namesakes):
            entry.remove(call)
            if entry.requests:
                self.by_id[call.id] = entry
        return True

    def find(self, call_id: str) -> list[Call]:
        entry = self.by_id.get(call_id)
        if isinstance(entry, Namesakes):
            return list(entry.requests)
        return [] if entry is None else [entry]

    def original(self, call: Call, arguments: Arguments, max_bytes: int) -> Call | None:
        """Give the call in flight that has this one's id, name and arguments.

        Arguments are compared as sent: validating may fill in a fresh default, such as a UUID.
        """
        try:
            request = portable_name(call.name), identity(as_text(arguments, max_bytes))
        except InvalidArguments:
            return None
        return self._namesakes(call.id).by_request.get(request)

    def _namesakes(self, call_id: str) -> Namesakes:
        entry = self.by_id[call_id]
        if isinstance(entry, Call):
            first, entry = entry, Namesakes()
            entry.add(first)
            self.by_id[call_id] = entry
        return entry
