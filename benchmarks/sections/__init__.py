"""The sections of a run. Each module has `async def measure(bench)`, which yields its rows."""

TITLES = {
    "dispatch": "Dispatch",
}
