"""A script that starts a report's kernel with no TCP port.

Even on Unix sockets, ipykernel listens on a port for the output of processes that it forks.
"""

import os
import sys
from typing import Any

import zmq
from ipykernel import kernelapp
from ipykernel.iostream import IOPubThread
from zmq.eventloop.zmqstream import ZMQStream


class _OnUnixSocket(IOPubThread):
    address = ""

    def _setup_pipe_in(self) -> None:
        self._pipe_uuid = os.urandom(16)
        puller = self.socket.context.socket(zmq.PULL)
        puller.linger = 0
        puller.bind(self.address)
        self._pipe_in = ZMQStream(puller, self.io_loop)
        self._pipe_in.on_recv(self._handle_pipe_msg)

    def _setup_pipe_out(self) -> tuple[Any, Any]:
        context: Any = zmq.Context()  # a forked process cannot use its parent's
        pusher = context.socket(zmq.PUSH)
        pusher.linger = 3000
        pusher.connect(self.address)
        return context, pusher


if __name__ == "__main__":
    _OnUnixSocket.address = f"ipc://{sys.argv.pop(1)}"
    vars(kernelapp)["IOPubThread"] = _OnUnixSocket
    kernelapp.launch_new_instance()
