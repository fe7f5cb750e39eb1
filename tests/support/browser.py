"""Headless Chromium, driven through the few WebDriver commands that the tests need."""

import base64
import contextlib
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from support.servers import Process, free_port, wait_for

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--window-size=1180,1040"),
    *(["--no-sandbox"] if os.geteuid() == 0 else []),  # Chromium will not start as root with its sandbox.
]
SELECT_ALL = "\ue009a\ue000"  # Control and A, and then every key up
TAB, ENTER, END, LEFT = "\ue004", "\ue007", "\ue010", "\ue012"

_CENTRE = "(b => [b.x + b.width / 2, b.y + b.height / 2])(document.querySelector(arguments[0]).getBoundingClientRect())"
_IS_SHOWN = "document.querySelector(arguments[0]).checkVisibility({visibilityProperty: true})"
_IS_IN_VIEW = """(inner => {
    const [a, b] = [inner, inner.closest(".grid, #strip")].map(each => each.getBoundingClientRect());
    return a.left >= b.left && a.right <= b.right && a.top >= b.top && a.bottom <= b.bottom;
})(document.querySelector(arguments[0]))"""
_IS_ON_SCREEN = """(inner => {
    const {left, top, height} = inner.getBoundingClientRect();
    return [top + 2, top + height - 2].every(y => inner.contains(document.elementFromPoint(left + 4, y)));
})(document.querySelector(arguments[0]))"""
_CONTROLS = """[...document.querySelectorAll("input, select, textarea, button, a")]
    .filter(each => each.checkVisibility())
    .map(each => [each, (each.type === "radio" ? each.parentElement : each).getBoundingClientRect()])
    .map(([each, box]) => [each, Math.min(box.width, box.height)])"""


class Browser:
    def __init__(self, http):
        self.http = http

    def send(self, path, body=None):
        response = self.http.get(path) if body is None else self.http.post(path, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def open(self, url):
        for each in ("about:blank", url):  # An address that differs only after its # would not load the page anew.
            self.send("url", {"url": each})

    def devtools(self, command, **params):
        return self.send("goog/cdp/execute", {"cmd": command, "params": params})

    @contextlib.contextmanager
    def as_phone(self):
        self.devtools("Emulation.setDeviceMetricsOverride", width=360, height=740, deviceScaleFactor=1, mobile=True)
        try:
            yield
        finally:
            self.devtools("Emulation.clearDeviceMetricsOverride")

    def evaluate(self, expression, *arguments):
        return self.send("execute/sync", {"script": f"return {expression}", "args": arguments})

    def texts(self, selector):
        return self.evaluate("[...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector)

    def click(self, selector):
        self.send(f"{self._find('css selector', selector)}/click", {})

    def click_across(self, selector, share):
        """Clicks at this share of the element's width."""
        self.evaluate("document.querySelector(arguments[0]).scrollIntoView({block: 'center'})", selector)
        box = self.evaluate("document.querySelector(arguments[0]).getBoundingClientRect()", selector)
        at = {"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            self.devtools("Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **at)

    def choose(self, selector, option):
        self.send(f"{self._find('css selector', selector)}/value", {"text": option})

    def type(self, selector, text):
        self.send(f"{self._find('css selector', selector)}/value", {"text": SELECT_ALL + text})

    def press(self, keys):
        (reference,) = self.send("element/active").values()
        self.send(f"element/{reference}/value", {"text": keys})

    def pick(self, selector, *paths):
        self.choose(selector, "\n".join(map(str, paths)))

    def drop(self, selector, *paths):
        x, y = self.evaluate(_CENTRE, selector)
        data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            self.devtools("Input.dispatchDragEvent", type=kind, x=x, y=y, data=data)

    def is_shown(self, selector):
        return self.evaluate(_IS_SHOWN, selector)

    def is_in_view(self, selector):
        """Whether the first match shows within whatever scrolls around it, wherever the page itself is scrolled."""
        return self.evaluate(_IS_IN_VIEW, selector)

    def is_on_screen(self, selector):
        """Whether the first match shows from top to bottom, as the page is scrolled now, with nothing over it."""
        return self.evaluate(_IS_ON_SCREEN, selector)

    def controls(self):
        """What a screen reader calls each control that is shown, and the shorter side of what can be tapped."""
        found = self.evaluate(_CONTROLS)
        return [(self.send(f"element/{next(iter(each.values()))}/computedlabel"), side) for each, side in found]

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
        httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False, timeout=60) as http,
    ):

        def is_listening():
            with contextlib.suppress(httpx.TransportError):
                return http.get("status").is_success

        wait_for(is_listening)
        browser = Browser(http)
        http.base_url = http.base_url.join(f"session/{browser.send('session', {'capabilities': wanted})['sessionId']}")
        yield browser


class _Relay(BaseHTTPRequestHandler):
    def relay(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        trouble = self.server.trouble(self.command, self.path)
        if trouble == "drop":
            return
        reply = httpx.Response(502, html="<h1>Bad Gateway</h1>")
        if trouble != 502:
            reply = self.server.service.request(self.command, self.path, content=body, headers=self.headers.items())
        self.send_response(reply.status_code)
        for name in {"content-type", "content-security-policy"} & set(reply.headers):
            self.send_header(name, reply.headers[name])
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(reply.content)

    do_GET = do_POST = do_PUT = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def unreliable_proxy(service):
    """A proxy at `url`. Its `trouble(method, path)` may wait, and may give "drop" or 502 in place of the reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.service, proxy.trouble, proxy.url = service, lambda *_: None, f"http://127.0.0.1:{proxy.server_port}/"
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
