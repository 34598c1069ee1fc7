"""A server that breaks its answers in ways that no SDK's would.

A call's `result` argument is its answer, or the name of a mishap. Over HTTP, a call without one
makes it die once the call's stream is open.
"""

import json
import os
import signal
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

RESULTS = {
    "server/discover": {"supportedVersions": []},
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "rough", "version": "1"},
    },
    "tasks/get": {"taskId": "t", "status": "completed"},
    "tools/list": {"tools": [{"name": "say", "inputSchema": {"type": "object"}}]},
}


def answer(request):
    if request["method"] == "tasks/result":
        error = {"code": -32602, "message": "No such task"}
        return json.dumps({"jsonrpc": "2.0", "id": request["id"], "error": error})
    known = RESULTS.get(request["method"])
    if "pages" in sys.argv and request["method"] == "tools/list":
        known = json.loads(sys.argv[-1])[request.get("params", {}).get("cursor", "first")]
    result = json.dumps(known) if known else request["params"]["arguments"]["result"]
    if result == "orphan":  # The child inherits the pipes.
        child = subprocess.Popen(["sleep", "600"])
        with open(sys.argv[-1], "w") as file:
            file.write(str(child.pid))
        os._exit(1)
    if result == "deaf":
        os.close(0)
        print(
            f'{{"jsonrpc": "2.0", "id": {request["id"]}, "result": {{"content": []}}}}', flush=True
        )
        signal.pause()
    if result == "unanswered":
        return ""
    if result == "die":
        with open(sys.argv[-1], "a") as file:
            file.write("ran\n")
        os._exit(1)
    if result == "stuck":
        signal.pause()
    if result == "batch":
        about = {"progressToken": request["params"]["_meta"]["progressToken"], "progress": 1}
        progress = {"method": "notifications/progress", "params": about}
        done = {"id": request["id"], "result": {"content": []}}
        return json.dumps([{"jsonrpc": "2.0", **each} for each in (progress, done)])
    if result == "pid":
        content = [{"type": "text", "text": "Done."}]
        result = json.dumps({"content": content, "structuredContent": {"pid": os.getpid()}})
    return f'{{"jsonrpc": "2.0", "id": {request["id"]}, "result": {result}}}'


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200 if "id" in request else 202)
        streams = "json" not in sys.argv
        self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
        self.end_headers()
        if request["method"] == "tools/call" and not request["params"]["arguments"]:
            self.server.server_close()
            self.wfile.write(b"id: resume-here\nretry: 1\ndata:\n\n")
            os._exit(1)
        if "id" in request:
            text = answer(request)
            self.wfile.write((f"data: {text}\n\n" if streams else text).encode())


if __name__ == "__main__":
    if "http" in sys.argv:
        server = HTTPServer(("127.0.0.1", 0), Handler)
        print(f"http://127.0.0.1:{server.server_port}/mcp", flush=True)
        server.serve_forever()
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            print(json.dumps({"id": request["id"], "message": "a log line, not an answer"}))
            print(answer(request), flush=True)
