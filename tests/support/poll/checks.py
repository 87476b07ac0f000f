"""The poll's own tests, which run in a box: `python3 -m unittest checks`."""

import os
import subprocess
import threading
import unittest
import urllib.error
import urllib.request
from http.server import ThreadingHTTPServer
from urllib.parse import urlencode

import app


class PollTest(unittest.TestCase):
    def setUp(self):
        app.reset()
        server = ThreadingHTTPServer(("127.0.0.1", 0), app.Poll)
        threading.Thread(target=server.serve_forever).start()
        self.addCleanup(server.server_close)
        self.addCleanup(server.shutdown)
        self.url = f"http://localhost:{server.server_port}/"

    def vote(self, voter, drink):
        with urllib.request.urlopen(self.url, urlencode({"voter": voter, "drink": drink}).encode()) as answer:
            return answer.read().decode()

    def test_a_second_vote_replaces_the_first(self):
        self.vote("Ada", "tea")
        self.vote("Ada", "water")
        assert app.query("SELECT * FROM votes") == [("Ada", "water")]

    def test_a_name_is_only_text(self):
        assert "tea: &lt;b&gt;Zoë&#x27;); --" in self.vote("<b>Zoë'); --", "tea")

    def test_an_unknown_drink_is_refused(self):
        with self.assertRaisesRegex(urllib.error.HTTPError, "400"):
            self.vote("Ada", "ink")
        assert app.query("SELECT * FROM votes") == []

    def test_a_browser_shows_the_votes(self):
        votes = {"Ada": "tea", "Bo": "tea", "Cy": "tea", "Di": "coffee", "Ed": "water", "Flo": "water"}
        for voter, drink in votes.items():
            self.vote(voter, drink)
        # Only loopback can be looked up, so that the browser does not call out.
        flags = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost",
            "--disable-gpu",
        ]
        flags += ["--no-sandbox"] if os.geteuid() == 0 else []
        flags += ["--window-size=480,400", "--screenshot=poll.png"]
        subprocess.run(["chromium-headless-shell", *flags, self.url], check=True, timeout=120)
        assert os.path.getsize("poll.png")
