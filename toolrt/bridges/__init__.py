"""Offers a session's tools to an agent framework. Each module needs the extra of its name."""

__all__: list[str] = []
