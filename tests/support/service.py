"""A real `volcano-ray serve`, and what its clients send."""

import base64
import json
import re
import signal
import urllib.request
from contextlib import contextmanager

import openai

from tests.support.cluster import free_port


class Service:
    def __init__(self, process, port, metrics, key):
        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self.options = {
            "base_url": f"{self.url}/v1",
            "api_key": key,
            "max_retries": 0,
            "timeout": 120,
        }
        self.client, self._metrics = openai.OpenAI(**self.options), metrics
        self.ask = self.client.chat.completions.create

    def metric(self, name):
        """Its value for each replica and label. They arrive a few seconds late."""
        with urllib.request.urlopen(self._metrics) as reply:
            found = re.findall(
                rf"^ray_volcano_{name}{{.*}} (.*)", reply.read().decode(), re.MULTILINE
            )
        return [float(each) for each in found]


@contextmanager
def served(head, *flags, key=None):
    port = free_port()
    variables = {"RAY_metrics_report_interval_ms": "1000"} | (
        {"VOLCANO_RAY_API_KEY": key} if key else {}
    )
    with head.start(
        "volcano-ray", "serve", "--port", port, "--dtype", "float32", *flags, **variables
    ) as process:
        try:
            said = ""
            while "Metrics: " not in said and (line := process.stderr.readline()):
                said += line
            assert process.stdout.readline().startswith("Ready"), said
            private = head.home / "volcano-ray/pools/default.json"
            ray = json.loads(private.read_text()) if private.exists() else head.variables
            token = {"Authorization": f"Bearer {ray['RAY_AUTH_TOKEN']}"}
            metrics = urllib.request.Request(re.search(r"Metrics: (\S*)", said)[1], headers=token)
            yield Service(process, port, metrics, key or "none")
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate(timeout=90)
    assert process.returncode == 0


def image_part(image):
    url = (
        image
        if isinstance(image, str)
        else f"data:image/png;base64,{base64.b64encode(image.data).decode()}"
    )
    return {"type": "image_url", "image_url": {"url": url}}


def messages(image, first, *later):
    roles = ("assistant", "user")
    opening = {"role": "user", "content": [image_part(image), {"type": "text", "text": first}]}
    return [opening, *({"role": roles[n % 2], "content": text} for n, text in enumerate(later))]
