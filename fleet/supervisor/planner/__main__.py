"""`python -m fleet.supervisor.planner FD WIRE_VERSION`. Supervisors of earlier releases run this command too."""

import socket
import sys
import threading

from fleet.schema.tree import SettingsError
from fleet.supervisor.core.specs import Plan
from fleet.supervisor.errors import StartError
from fleet.supervisor.planner.messages import PlanRequest
from fleet.supervisor.planner.plan import build_plan
from ipc.control import ControlProgress, ControlResult
from ipc.wire import WIRE_VERSION, FrameReader, frame, is_compatible


def main(descriptor: int, wire_version: int) -> None:
    channel = socket.socket(fileno=descriptor)
    sending = threading.Lock()

    def send(message: Plan | ControlProgress | ControlResult) -> None:
        with sending:
            channel.sendall(frame(message))

    if not is_compatible(wire_version):
        versions = f"wire version {WIRE_VERSION}, not {wire_version}"
        send(ControlResult(f"the installed release cannot run beside the running one ({versions}); restart the fleet"))
        return
    reader = FrameReader[PlanRequest](PlanRequest)
    while data := channel.recv(2**16):
        for request in reader.feed(data):
            try:
                send(build_plan(request, lambda text: send(ControlProgress(text))))
            except (SettingsError, StartError) as error:
                send(ControlResult(str(error), retryable=isinstance(error, StartError)))
            return


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
