"""What the manual's examples call out to, on loopback: a model, pip's index, and sites by their names."""

import contextlib
import os
import re
import shutil
import socket
import sysconfig
import zipfile
from pathlib import Path

from sandlot.network.proxy.authority import Authority
from sandlot_testing import Reply, ScriptedModel, ToolCall
from support import servers

_SHELLS = ("execute", "run", "bash", "Bash", "mcp__sandbox__run")
_PRIMES = "for n in range(2, 230): all(n % d for d in range(2, n)) and print(n)"


def _act(request):
    """Whatever it is asked for, it runs a script for 50 primes, and saves those in the file that is named."""
    asked = str(request.body["messages"][0]["content"])
    if "three sub-agents" in asked:
        tasks = [{"description": f"Save as fix{n}.txt.", "subagent_type": "general-purpose"} for n in "123"]
        return Reply(tool_calls=[ToolCall("task", task) for task in tasks])
    (shell,) = [tool["name"] for tool in request.body["tools"] if tool["name"] in _SHELLS]
    names = re.findall(r" (?:as|in) ([\w/]+\.(?:txt|md|png))\.", asked) or ["primes.txt"]
    return ToolCall(shell, {"command": f"python -c '{_PRIMES}' | tee {names[-1]}"})


class World:
    """While it is entered, this process's variables lead there, and its proxy leads nowhere else."""

    def __init__(self, folder, patch):
        self._folder, self._patch, self._held = folder, patch, contextlib.ExitStack()
        self._authority, self._sites = Authority("of the manual"), {}

    def __enter__(self):
        script = [_act, lambda request: "\n".join(request.tool_results)]
        self.model = self._held.enter_context(ScriptedModel(script))
        index, proxy = (self._held.enter_context(servers.Server(each)) for each in (self._index, self._proxy))
        (trusted := self._folder / "trusted.pem").write_bytes(self._authority.certificate)
        for name in list(os.environ):
            if re.search(r"_proxy$|^pip_|^uv_|ssl_cert", name, re.IGNORECASE):
                self._patch.delenv(name)
        variables = {
            "HOME": self._folder / "home",
            "ANTHROPIC_BASE_URL": self.model.url,
            "ANTHROPIC_API_KEY": self.model.api_key,
            # The examples never close their clients, which Python would warn of.
            "ANTHROPIC_CUSTOM_HEADERS": "Connection: close",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{index.url}/simple",
            "HTTP_PROXY": proxy.url,
            "HTTPS_PROXY": proxy.url,
            "NO_PROXY": "127.0.0.1,localhost",
            "SSL_CERT_FILE": trusted,
        }
        for name, value in variables.items():
            self._patch.setenv(name, str(value))
        return self

    def __exit__(self, *_):
        self._held.close()

    def site(self, name, handler=servers.echo):
        self._sites[name] = servers.Server(handler, self._authority.context_for(name))
        return self._held.enter_context(self._sites[name])

    def primes_seen(self):
        """How many times the model was shown the output of its script."""
        return sum("227\n229" in result for request in self.model.requests for result in request.tool_results)

    def _proxy(self, request):
        if request.command != "CONNECT" or not (site := self._sites.get(request.path.partition(":")[0])):
            request.answer(status=502)
            return
        with socket.create_connection(("127.0.0.1", site.port)) as onward:
            request.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            request.close_connection = True
            servers.splice(request.connection, onward)

    def _index(self, request):
        """Real packages take long to install. Each is an empty module, with its real program if any."""
        _, kind, name, *_ = request.path.split("/")
        wheel = self._folder / f"{name}-1-py3-none-any.whl"
        if kind == "simple":
            request.answer(f'<a href="/files/{name}/{wheel.name}">1</a>'.encode(), Content_Type="text/html")
            return
        with zipfile.ZipFile(wheel, "w") as archive:
            archive.writestr(f"{name}.py", "")
            if program := shutil.which(name, path=sysconfig.get_path("scripts")):
                archive.write(program, f"{name}-1.data/scripts/{name}")
            about = f"{name}-1.dist-info"
            archive.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            archive.writestr(f"{about}/RECORD", "")
        request.answer(Path(wheel).read_bytes())
