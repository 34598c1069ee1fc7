import sys
from types import ModuleType

from toolrt import _log


def test_logging_while_another_thread_is_importing_structlog(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "structlog", ModuleType("structlog"))
    assert not _log.wants(10)
    _log.error("it failed", tool="book")
    assert caplog.messages == ["it failed tool='book'"]
