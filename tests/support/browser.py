"""Headless Chromium, driven through the few WebDriver commands that the tests need."""

import base64
import contextlib
import os
import shutil

import httpx

from support.servers import Process, free_port, wait_for

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--window-size=1180,900"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium will not start as root with its sandbox.
]
SELECT_ALL = "\ue009a\ue000"  # Control and A, and then every key up


class Browser:
    def __init__(self, http):
        self.http = http

    def send(self, path, body=None):
        response = self.http.get(path) if body is None else self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def open(self, url):
        self.send("url", {"url": url})

    def evaluate(self, expression, *arguments):
        return self.send("execute/sync", {"script": f"return {expression}", "args": arguments})

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def click(self, selector):
        self.send(f"{self._find('css selector', selector)}/click", {})

    def choose(self, selector, option):
        self.send(f"{self._find('css selector', selector)}/value", {"text": option})

    def type(self, selector, text):
        self.send(f"{self._find('css selector', selector)}/value", {"text": SELECT_ALL + text})

    def complaints(self):
        """What the console has shown since it was last asked, such as a script's errors and the policy's refusals."""
        return [entry["message"] for entry in self.send("se/log", {"type": "browser"})]

    def screenshot(self):
        return base64.b64decode(self.send(f"{self._find('css selector', 'body')}/screenshot"))

    def _find(self, using, value):
        (reference,) = self.send("element", {"using": using, "value": value}).values()
        return f"element/{reference}"


@contextlib.contextmanager
def chromium(folder):
    port = free_port()
    options = {"binary": shutil.which("chromium"), "args": [*FLAGS, f"--user-data-dir={folder / 'profile'}"]}
    wanted = {"alwaysMatch": {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "WARNING"}}}
    with (
        Process(["chromedriver", f"--port={port}"], folder / "chromedriver.log"),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http,
    ):

        def is_listening():
            with contextlib.suppress(httpx.TransportError):
                return http.get("status").is_success

        wait_for(is_listening)
        browser = Browser(http)
        http.base_url = http.base_url.join(f"session/{browser.send('session', {'capabilities': wanted})['sessionId']}")
        yield browser
