"""Offers a session's tools to an agent framework. Each module needs the extra of its name."""

from toolrt import keep_results

__all__ = ["keep_results"]
