"""A real Jupyter kernel that has loaded the notebook extension."""

import os

import nbformat
from jupyter_client.manager import start_new_kernel


def text_of(outputs):
    parts = []
    for output in outputs:
        parts += [output.get("text", ""), "\n".join(output.get("traceback", []))]
        parts += [f"{mime} {content}\n" for mime, content in output.get("data", {}).items()]
    return "".join(parts)


class Kernel:
    def __init__(self, folder):
        # Its own folders, so that the user's profile and sandlot.toml play no part.
        env = os.environ | {"IPYTHONDIR": str(folder / "ipython"), "XDG_CONFIG_HOME": str(folder / "config")}
        self.folder = folder
        self.manager, self.client = start_new_kernel(cwd=folder, env=env)
        self.ok("%load_ext sandlot_notebook")

    def run(self, code, on_text=lambda _: None):
        outputs = []

        def take(message):
            if message["msg_type"] in ("stream", "display_data", "execute_result", "error"):
                outputs.append(nbformat.v4.output_from_msg(message))
                if message["msg_type"] == "stream":
                    on_text(message["content"]["text"])

        reply = self.client.execute_interactive(code, output_hook=take, timeout=120, stop_on_error=False)
        return reply["content"].get("ename"), outputs

    def ok(self, code):
        error, outputs = self.run(code)
        assert error is None, text_of(outputs)
        return text_of(outputs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel()
