"""The sections of a run. Each module's `measure(bench)`, plain or async, yields its rows."""

TITLES = {
    "dispatch": "Dispatch",
    "layers": "Where a dispatch's time goes",
    "executors": "Threads and processes",
    "latency": "Latency when idle",
    "load": "Latency under load",
    "scale": "Many calls in flight",
    "waiting": "Many calls or tenants waiting",
    "memory": "Memory for a call in flight",
    "startup": "Start-up",
    "control": "Policies and control features",
    "width": "Interfaces, kinds of tool, repairs and refusals",
    "arguments": "Size of the arguments",
    "bfcl": "Real schemas (BFCL)",
    "providers": "Model providers",
    "mcp": "MCP over stdio",
    "bridges": "Framework bridges",
    "crashes": "Calls that survive a crash",
}
