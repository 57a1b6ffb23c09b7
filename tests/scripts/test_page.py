import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from installed_package import write_model_on_a_package

pytestmark = [pytest.mark.slow, pytest.mark.version_independent]

FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --remote-debugging-pipe"""


class Browser:
    """Chromium, driven over the DevTools pipe so that no driver is needed."""

    def __init__(self, program, profile):
        self._pipe, theirs = socket.socketpair()
        self._pipe.settimeout(60)
        flags = [*FLAGS.split(), f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        # Chromium reads commands from descriptor 3 and answers on 4.
        command = ["sh", "-c", 'exec "$@" 3<&0 4<&0 </dev/null', "sh", program, *flags]
        self._process = subprocess.Popen(
            command,
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        theirs.close()
        self._unread, self._session, self.events = b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._pipe.recv(1 << 16)
            assert chunk, "Chromium ended"
            self._unread += chunk
        message, self._unread = self._unread.split(b"\0", 1)
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        request = {"id": 1, "method": method, "params": params, **self._session}
        self._pipe.sendall(json.dumps(request).encode() + b"\0")
        while "id" not in (reply := self._receive()):
            pass
        return reply["result"]

    def seen(self, method):
        return [event["params"] for event in self.events if event.get("method") == method]

    def open(self, path):
        url = path.resolve().as_uri()
        self.call("Page.navigate", url=url)
        while self.evaluate("location.href + document.readyState") != f"{url}complete":
            pass

    def evaluate(self, expression):
        reply = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply
        return reply["result"].get("value")

    def each(self, selector, expression):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => {expression})")

    def close(self):
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._pipe.close()


@pytest.fixture
def browser(tmp_path):
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs Chromium or Chrome on PATH")
    browser = Browser(program, tmp_path / "profile")
    yield browser
    browser.close()


def test_page(unclone, browser):
    name = "<i id='injected'>&amp;.py"
    Path("models.py").rename(name)
    unclone.succeeds("explain", f"{name}:small", "--backend", "portable", "--html", "page.html")
    browser.open(Path("page.html"))

    assert browser.each("h1", "e.textContent") == [f"{name}:small"]
    assert "# <b>kept</b> & [bold]shown" in " ".join(browser.each("#copies code", "e.textContent"))
    assert browser.each("#injected, #copies b", "e.tagName") == []
    assert "Bytes copied" in browser.each("#summary td", "e.textContent")

    assert browser.each("figcaption b", "e.textContent") == ["stock", "unclone"]
    assert all(browser.each("figure", "e.querySelector('rect').getBoundingClientRect().height"))
    assert len(browser.each(".live tbody tr:first-child", "1")) == 2
    stock, ours = browser.each("svg", "e.clientHeight")
    assert ours < stock
    browser.each("#same-scale", "e.click()")
    assert browser.each("svg", "e.clientHeight") == [stock, stock]

    def outcomes():
        return set(browser.each("#copies .outcome", "e.textContent"))

    assert {"copy remains", "copy avoided"} <= outcomes()
    browser.each("#outcome", "(e.value = 'copy avoided', e.dispatchEvent(new Event('input')))")
    assert outcomes() == {"copy avoided"}
    browser.each("#outcome", "(e.value = '', e.dispatchEvent(new Event('input')))")
    browser.each("#filter", "e.focus()")
    browser.call("Input.insertText", text="REMAINS clone")
    assert outcomes() == {"copy remains"}

    assert len(browser.seen("Network.requestWillBeSent")) == 1
    assert browser.seen("Runtime.exceptionThrown") == browser.seen("Log.entryAdded") == []

    write_model_on_a_package()
    out = unclone.succeeds("lower", "mine.py:build", "-o", "out.pte", "--html", "mine.html")
    browser.open(Path("mine.html"))
    (summary,) = browser.each("#summary + p", "e.textContent")
    (to_link,) = browser.each("pre", "e.textContent")
    assert f"{summary}\n" in out and "aten::flip.out" in to_link
    assert browser.each(".packages td", "e.textContent")[:3] == ["layers", "copy remains", "3"]
    assert set(browser.each("#copies tbody tr", "e.dataset.package")) == {""}
    browser.each("#packages", "e.click()")
    assert set(browser.each("#copies tbody tr", "e.dataset.package")) == {"", "layers"}
