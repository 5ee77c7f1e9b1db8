"""A small service for tests to copy into a project. Its first argument is the port."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

WORK_S, WAIT_S, SIGN, STATUS = 0.005, 0, 1, 200
TOKEN_S, ANSWER = 0.004, "{}"
DEVICE = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        self.reply(200 if self.path == "/health" else 404)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if isinstance(body, dict):
            return self.stream(body)
        if STATUS is None:
            print("out of luck", file=sys.stderr)
            os._exit(7)
        if STATUS != 200:
            print("the weights are missing", file=sys.stderr)
        time.sleep(WAIT_S)
        with DEVICE if WORK_S else nullcontext():
            time.sleep(WORK_S)
        self.reply(STATUS)
        self.wfile.write(json.dumps([[SIGN * value for value in row] for row in body]).encode())

    def stream(self, body):
        """Answers with the prompt's last word, and goes on only if it is told to ignore the end."""
        self.reply(200, "text/event-stream")
        answer = ANSWER.format(body["messages"][-1]["content"].split()[-1]) + body.get("suffix", "")
        tokens = [answer, *[" and"] * (body["max_tokens"] - 1) * body.get("ignore_eos", False)]
        for token in tokens:
            time.sleep(TOKEN_S)
            self.wfile.write(f"data: {json.dumps({'choices': [{'delta': {'content': token}}]})}\n\n".encode())
        self.wfile.write(b"data: [DONE]\n\n")


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    if "CHILDREN" in os.environ:
        sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
        children = [subprocess.Popen(sleeper, start_new_session=each).pid for each in (False, True)]
        daemon = (
            f"import subprocess as s; print(s.Popen({sleeper}, env={{}}, stdout=-3, start_new_session=1).pid)"
        )
        children.append(int(subprocess.check_output([sys.executable, "-c", daemon])))
        with open(os.environ["CHILDREN"], "a") as file:  # noqa: PTH123
            print(os.getpid(), *children, file=file)
    server = Server(("127.0.0.1", int(sys.argv[1])), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
