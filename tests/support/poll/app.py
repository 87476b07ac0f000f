"""A small web application that keeps a poll in PostgreSQL. A test copies this folder into a box."""

import contextlib
import html
import os
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs

import psycopg2

COLORS = {"tea": "#00aa00", "coffee": "#aa5500", "water": "#0055ff"}
PIXELS_PER_VOTE, BAR_HEIGHT = 50, 40


def query(statement, *values):
    with contextlib.closing(psycopg2.connect(os.environ["DATABASE_URL"])) as connection:
        connection.autocommit = True
        cursor = connection.cursor()
        cursor.execute(statement, values)
        return cursor.fetchall() if cursor.description else None


def reset():
    query("DROP TABLE IF EXISTS votes; CREATE TABLE votes (voter text PRIMARY KEY, drink text NOT NULL)")


def page():
    rows = query(
        "SELECT drink, count(*), string_agg(voter, ', ' ORDER BY voter) FROM votes GROUP BY 1 ORDER BY 1"
    )
    bars = "".join(
        f'<p style="line-height:20px">{drink}: {html.escape(voters)}</p>'
        f'<div style="width:{count * PIXELS_PER_VOTE}px;height:{BAR_HEIGHT}px;'
        f'background:{COLORS[drink]}"></div>'
        for drink, count, voters in rows
    )
    return f'<!doctype html><meta charset="utf-8"><h1>What shall we drink?</h1>{bars}'


class Poll(BaseHTTPRequestHandler):
    """GET shows the votes, and POST casts or changes one."""

    def do_GET(self):
        self.answer(HTTPStatus.OK, page())

    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        voter, drink = (form.get(name, [""])[0] for name in ("voter", "drink"))
        if not voter or drink not in COLORS:
            self.answer(HTTPStatus.BAD_REQUEST, "Give your name, and one of the drinks.")
            return
        query(
            "INSERT INTO votes VALUES (%s, %s) ON CONFLICT (voter) DO UPDATE SET drink = %s",
            voter,
            drink,
            drink,
        )
        self.answer(HTTPStatus.OK, page())

    def answer(self, status, text):
        self.send_response(status)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(text.encode())
