"""Who runs, who waits and who stops. Synchronous, and unaware of any event loop."""
