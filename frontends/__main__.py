"""A frontend process, as the supervisor starts it."""

import socket

import uvloop

from frontends.process.frontend import Frontend
from ipc.child import Child
from ipc.settings.frontend import FrontendSettings


async def main() -> None:
    child = Child(FrontendSettings)
    try:
        frontend = Frontend(child)
    except (OSError, ValueError, ImportError) as error:
        child.cannot_boot(str(error))
    await frontend.run_on([socket.socket(fileno=descriptor) for descriptor in child.boot.sockets])


uvloop.run(main())
