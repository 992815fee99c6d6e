"""A real ipykernel, and what it sends back for a cell."""

import re
import time
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel


@dataclass
class Reply:
    content: dict = field(default_factory=dict)
    outputs: list = field(default_factory=list)

    def of(self, kind):
        return [content for found, content in self.outputs if found == kind]

    @property
    def value(self):
        return [result["data"]["text/plain"] for result in self.of("execute_result")]

    @property
    def printed(self):
        return "".join(stream["text"] for stream in self.of("stream"))

    @property
    def report(self):
        (display,) = self.of("display_data")
        return (self.of("update_display_data") or [display])[-1]["data"]["text/plain"]

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[\d;]*m", "", "\n".join(self.of("error")[0]["traceback"]))


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = start_new_kernel(cwd=folder)

    def run(self, code, interrupt_at=None):
        reply = Reply()

        def collect(message):
            reply.outputs.append((message["msg_type"], message["content"]))
            if interrupt_at and interrupt_at in message["content"].get("text", ""):
                time.sleep(0.2)
                self.manager.interrupt_kernel()

        run = self.client.execute_interactive
        reply.content = run(code, output_hook=collect, timeout=120, stop_on_error=False)["content"]
        return reply

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
