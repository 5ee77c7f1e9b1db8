"""A local server of streamed completions, with the faults that real ones show only by chance."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        # A client that meets a fault hangs up, while this server is writing or waits for its next request.
        with suppress(ConnectionError):
            super().handle()

    def is_refused(self):
        """Notes the request's key, and answers one that has none on a guarded route."""
        self.server.keys.append(key := self.headers.get("Authorization"))
        if refused := self.command in self.server.guarded and not key:
            self.answer(self.server.refusal, {"error": {"message": "Give a key."}})
        return refused

    def do_GET(self):
        if self.is_refused():
            return
        self.answer(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.is_refused():
            return None
        server.requests.append(body)
        fault = server.fault if len(server.requests) > server.healthy_requests else None
        key = self.headers.get("Authorization", "")
        if unknown := sorted(body.keys() & server.unknown_fields):
            errors = [{"type": "extra_forbidden", "loc": ["body", name]} for name in unknown]
            return self.answer(400, {"message": str(errors), "input": body})
        if isinstance(fault, int):
            return self.answer(fault, {"error": {"message": f"Refused {key}, or {key[:20]}..."}})
        if fault == "unstreamed":
            return self.answer(200, {"choices": [{"message": {"content": "All at once."}}]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.stream(body, fault, key)

    def stream(self, body, fault, key):
        server, prompt = self.server, body["prompt"] if "prompt" in body else body["messages"][0]["content"]
        cached = fault == "cached" or (server.caches and prompt in server.prompts)
        server.prompts.append(prompt)
        tokens = [f"t{at}\u2028" for at in range(body["max_tokens"] - (fault == "short"))]
        self.event({"choices": [{"delta": {"role": "assistant", "content": None}}]})
        time.sleep(0 if cached else server.prompt_s)
        step = server.tokens_a_chunk
        for at in range(0, len(tokens), step):
            text = "".join(tokens[at : at + step])
            self.event({"choices": [{"text": text} if "prompt" in body else {"delta": {"content": text}}]})
            if fault in ("cut", "stalled", "ended", "failed", "garbled"):
                return self.break_off(fault, key)
        self.event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        usage = {"completion_tokens": len(tokens), "prompt_tokens": len(prompt.split())}
        if server.reports_cache:
            usage["prompt_tokens_details"] = {"cached_tokens": usage["prompt_tokens"] * cached}
        self.event({"choices": [], "usage": usage})
        self.chunk(b": ping\r\n\r\ndata: [DONE]\r\n\r\n")
        self.chunk(b"")

    def break_off(self, fault, key):
        self.close_connection = True
        if fault == "stalled":
            self.server.closing.wait(30)
        elif fault == "failed":
            self.event({"error": {"message": f"Out of slots for {key}"}})
        elif fault == "garbled":
            self.chunk(b'data: {"choices": [\n\n')
        if fault != "cut":
            self.chunk(b"")

    def event(self, value):
        self.chunk(f"data: {json.dumps(value, ensure_ascii=False)}\n\n".encode())

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def answer(self, status, value):
        data = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Location", f"{self.server.url}/moved")
        self.end_headers()
        self.wfile.write(data)


@contextmanager
def serving(**behaviour):
    """`fault` begins after `healthy_requests`. It is a status, or one of the words in `Handler`."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    usual = {"fault": None, "healthy_requests": 0, "models": ["tiny"], "unknown_fields": set(), "prompt_s": 0}
    usual |= {"tokens_a_chunk": 1, "caches": False, "reports_cache": True, "guarded": (), "refusal": 401}
    vars(server).update(usual | behaviour, requests=[], prompts=[], keys=[], closing=threading.Event())
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.closing.set()
        server.shutdown()
        server.server_close()
