"""The systemd unit for this installation."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

_HOMES = ("/home", "/root", "/run/user")
_TEMPORARY = ("/tmp", "/var/tmp")
_DEFAULT_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")
_WATCHDOG_SECONDS = 60
_STOP_MARGIN_SECONDS = 60

_UNIT = """\
[Unit]
Description=Fleet, a supervisor and router for LLM serving
Wants=network-online.target
After=network-online.target

[Service]
Type=notify
ExecStart={start}
ExecReload={reload}
{directory}Restart=on-failure
RestartSec=5
# Exit code 2 is a mistake in the settings, which no restart mends.
RestartPreventExitStatus=2
WatchdogSec={watchdog}
# Fleet extends these by itself for as long as a download, a reload or a drain is under way.
TimeoutStartSec=300
TimeoutStopSec={stop}
# Only the supervisor gets SIGTERM, so that it can drain its children in order.
KillMode=mixed
# A child that runs out of memory is restarted; the fleet stays up.
OOMPolicy=continue
LimitNOFILE=1048576
LimitMEMLOCK=infinity
TasksMax=infinity
SyslogIdentifier={name}

{identity}
RuntimeDirectory={name}
RuntimeDirectoryMode=0700
StateDirectory={name}
StateDirectoryMode=0700
CacheDirectory={name}
# Models and compiled kernels go to the cache directory.
Environment=HOME=%S/{name} XDG_CACHE_HOME=%C/{name} HF_HOME=%C/{name}/huggingface
{search_path}# For FLEET_* variables, HF_TOKEN, and the variables that secrets in the settings refer to.
EnvironmentFile=-/etc/{name}/environment

# PrivateDevices, DevicePolicy, ProtectClock and ProcSubset would hide GPUs, and MemoryDenyWriteExecute would
# break their compilers. Leave them unset.
NoNewPrivileges=yes
{capabilities}
ProtectSystem=strict
{writable}ProtectHome={home}
PrivateTmp={private_tmp}
ProtectControlGroups=yes
ProtectHostname=yes
ProtectKernelLogs=yes
ProtectKernelTunables=yes
ProtectProc=invisible
LockPersonality=yes
RestrictRealtime=yes
RestrictSUIDSGID=yes
SystemCallArchitectures=native
UMask=0077

[Install]
WantedBy=multi-user.target
"""


def render_unit(
    *,
    name: str,
    user: str,
    groups: Sequence[str],
    start: Sequence[str],
    reload: Sequence[str],
    working_dir: str | None,
    program_dirs: Sequence[str],
    readable: Sequence[str],
    writable: Sequence[str],
    low_port: bool,
    drain_timeout: float,
) -> str:
    """`program_dirs` go first in PATH. `readable` and `writable` are the paths that the sandbox must not hide."""

    def needs(roots: Sequence[str]) -> bool:
        return any(Path(path).is_relative_to(root) for path in (*readable, *writable) for root in roots)

    shares_tmp = needs(_TEMPORARY)
    writable = [*writable, *(_TEMPORARY if shares_tmp else ())]
    binding = "CAP_NET_BIND_SERVICE" if low_port else ""
    search_path = "PATH=" + ":".join(dict.fromkeys((*program_dirs, *_DEFAULT_PATH)))
    return _UNIT.format(
        name=name,
        start=" ".join(_quote(word).replace("$", "$$") for word in start),
        reload=" ".join(_quote(word).replace("$", "$$") for word in reload),
        directory=f"WorkingDirectory={working_dir.replace('%', '%%')}\n" if working_dir else "",
        search_path=f"# Where the engines' programs are.\nEnvironment={_quote(search_path)}\n" if program_dirs else "",
        watchdog=_WATCHDOG_SECONDS,
        stop=math.ceil(drain_timeout) + _STOP_MARGIN_SECONDS,
        identity=f"User={user}" + (f"\nSupplementaryGroups={' '.join(groups)}" if groups else ""),
        capabilities=f"CapabilityBoundingSet={binding}" + (f"\nAmbientCapabilities={binding}" if binding else ""),
        writable=f"ReadWritePaths={' '.join(map(_quote, writable))}\n" if writable else "",
        home="read-only" if needs(_HOMES) else "yes",
        private_tmp="no" if shares_tmp else "yes",
    )


def _quote(word: str) -> str:
    word = word.replace("%", "%%")
    if re.fullmatch(r"[\w@%+=:,./-]+", word):
        return word
    return '"' + re.sub(r'[\\"\x00-\x1f]', lambda match: f"\\x{ord(match[0]):02x}", word) + '"'
