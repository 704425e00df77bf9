"""A scoring service: POST one row as a JSON object, and get its prediction.

python examples/serve.py clicks.fm 8000
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fieldwise import load_scorer

MOST_BYTES = 1 << 20
scorer = load_scorer(sys.argv[1])  # one for all threads


def answer(row):
    if scorer.classes_ is None:
        return {"prediction": scorer.predict_one(row)}
    chances = scorer.predict_proba_one(row).tolist()
    return {"probabilities": dict(zip(map(str, scorer.classes_), chances, strict=True))}


class Handler(BaseHTTPRequestHandler):
    timeout = 10

    def do_POST(self):
        try:
            length = int(self.headers.get("Content-Length", 0))
            if not 0 < length <= MOST_BYTES:
                raise ValueError(f"send a JSON object of at most {MOST_BYTES} bytes")
            status, reply = 200, answer(json.loads(self.rfile.read(length)))
        except (TypeError, ValueError, RecursionError) as error:
            status, reply = 400, {"error": str(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler) as server:
    print(f"Listening on port {server.server_port}", flush=True)
    server.serve_forever()
