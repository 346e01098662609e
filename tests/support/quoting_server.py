"""An OpenAI-compatible server that quotes each request whole, and logs it.

quoting_server.py PORT reply|refuse|die|die_at_once

It quotes in its reply, in an error, or as it exits. Only the last does so for a trial's warm-up.
"""

import http.server
import json
import os
import sys

PORT, MODE = sys.argv[1:]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, '{"data": [{"id": "fake"}]}')

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        is_warm_up = "Say hello" in body
        print(body, flush=True)
        if MODE == "die_at_once" or (MODE == "die" and not is_warm_up):
            os._exit(3)
        if MODE == "refuse" and not is_warm_up:
            return self.answer(400, json.dumps({"error": {"message": body}}))
        choice = {"delta": {"content": body}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 10, "completion_tokens": 5}
        self.answer(200, f"data: {json.dumps({'choices': [choice], 'usage': usage})}\n\n")

    def answer(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


http.server.HTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
