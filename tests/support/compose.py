"""Small Compose projects, of boxes that have Python."""

from sandlot import Compose


def web(text, port=8000, bind="0.0.0.0", **keys):
    """A service that answers each GET with `text`."""
    script = f"mkdir -p /site{port}; echo {text} > /site{port}/index.html; cd /site{port}; "
    return {"command": ["sh", "-c", f"{script}exec python3 -m http.server -b {bind} {port}"], **keys}


def project(folder, networks=None, **services):
    return Compose({"services": services, "networks": networks}, folder=folder)


def get(box, host, port=8000):
    """What a program that knows no proxy gets from a server: the body, or the name of its error."""
    script = (
        "import http.client\n"
        "try:\n"
        f"    client = http.client.HTTPConnection({host!r}, {port}, timeout=20); client.request('GET', '/')\n"
        "    print(client.getresponse().read().decode())\n"
        "except OSError as error: print(type(error).__name__)"
    )
    return box.run(["python3", "-c", script]).check().stdout.strip()
