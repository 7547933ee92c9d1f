"""`python -m fleet.supervisor try|take-over FD`, as a supervisor of this or an earlier release runs it to upgrade."""

import asyncio
import contextlib
import os
import sys

from fleet.schema.tree import SettingsError
from fleet.supervisor import handover
from fleet.supervisor.errors import StartError
from fleet.supervisor.supervisor import Supervisor
from fleet.supervisor.system.log_files import LogFiles
from fleet.supervisor.system.output import FleetLog
from fleet.supervisor.system.resources import RuntimeResources
from fleet.supervisor.upgrade import TRIAL, TRIAL_PASSED
from ipc.logs import configure_logging, style_of


async def main(mode: str, content: bytes) -> None:
    saved = handover.decode(content)
    for descriptor in saved.descriptors:
        os.set_inheritable(descriptor, False)
    resources = RuntimeResources.restore(saved.resources)
    log_settings = saved.rollouts.plan.log
    output = FleetLog(style_of(log_settings), LogFiles(resources.state_dir))
    output.restore(saved.log)
    # Until it runs, a supervisor reads, writes and signals nothing, so a trial may make one beside the running one.
    supervisor = Supervisor(saved.rollouts.sources, resources, output, saved)
    if mode == TRIAL:
        print(TRIAL_PASSED, flush=True)
        os._exit(0)  # An orderly exit would give up what the running supervisor holds.
    configure_logging(log_settings, output.write)
    with contextlib.closing(resources), contextlib.closing(output):
        await supervisor.run()


if __name__ == "__main__":
    with open(int(sys.argv[2]), "rb") as file:
        state = file.read()
    try:
        asyncio.run(main(sys.argv[1], state))
    except (SettingsError, StartError) as error:
        sys.exit(str(error))
