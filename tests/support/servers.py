"""Local stand-ins for the model hub and for a paid chat endpoint."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=()):
        with suppress(OSError):  # the client gave up
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)


@contextmanager
def serving(handler, **state):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    vars(server).update(state, url=f"http://127.0.0.1:{server.server_port}")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def serving_hub(repositories, is_mirror):
    class Hub(Handler):
        def do_GET(self):
            self.server.asked += 1
            name, _, rest = self.path[1:].partition("/resolve/")
            if name not in repositories:
                return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
            file, commit = repositories[name] / rest.partition("/")[2], {"X-Repo-Commit": "a" * 40}
            if not file.is_file():
                named = commit | {"X-Error-Code": "EntryNotFound"}
                return self.reply(404, headers=() if is_mirror else named)
            if self.command == "GET":
                self.server.downloads.append(f"{name}/{file.name}")
            body = file.read_bytes()
            return self.reply(200, body, commit | {"ETag": hashlib.sha1(body).hexdigest()})

        do_HEAD = do_GET

    return serving(Hub, downloads=[], asked=0)


def serving_chat(respond):
    """`respond(request body, its number)` gives the reply's text, or (status, raw body)."""

    class Chat(Handler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.requests.append(body)
            self.server.keys.add(self.headers["Authorization"])
            self.server.headers.append(self.headers)
            said = respond(body, len(self.server.requests))
            if not isinstance(said, tuple):
                choice = {
                    "index": 0,
                    "finish_reason": "stop",
                    "message": {"role": "assistant", "content": said},
                }
                said = (
                    200,
                    json.dumps(
                        {"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 2}}
                    ),
                )
            self.reply(
                said[0], said[1].encode(), {"Content-Type": "application/json", "Retry-After-Ms": 1}
            )

    return serving(Chat, requests=[], keys=set(), headers=[])
