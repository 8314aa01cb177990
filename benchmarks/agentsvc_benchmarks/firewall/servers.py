"""The servers that the studies load. Each runs on a node of the lab, from settings of its own."""

import os
import sys
from contextlib import AbstractContextManager
from pathlib import Path

from agentsvc_benchmarks.firewall.hosts import Node
from agentsvc_benchmarks.firewall.lab_rig import LabRig
from agentsvc_benchmarks.lab.sandbox import LabError

SERVER_NAME = "lab.example"  # the Core Rule Set counts an address in the Host header against a request
WEB_PORT, PROXY_PORT = 8080, 3128
_THREADS = 25
_MODULES = Path("/usr/lib/apache2/modules")
_RULE_SET = Path("/usr/share/modsecurity-crs/rules")
_FILES = f"{Node.folder}/files"
_APACHE = f"""
ServerName {SERVER_NAME}
User nobody
Group #65534
DefaultRuntimeDir {Node.folder}
ErrorLog /dev/null
DocumentRoot {_FILES}
ForceType text/html
EnableSendfile On
MaxKeepAliveRequests 0
ListenBacklog 4096
ServerLimit 1
StartServers 1
ThreadLimit {{threads}}
ThreadsPerChild {{threads}}
MaxRequestWorkers {{threads}}
"""
_MODSECURITY = f"""
SecRuleEngine On
SecRequestBodyAccess On
SecResponseBodyAccess On
SecResponseBodyMimeType text/html
SecResponseBodyLimit 524288
SecResponseBodyLimitAction ProcessPartial
SecPcreMatchLimit 100000
SecPcreMatchLimitRecursion 100000
SecDataDir {Node.folder}/modsecurity
SecAuditEngine Off
SecStatusEngine Off
Include /etc/modsecurity/crs/crs-setup.conf
Include {_RULE_SET}/*.conf
"""
_VSFTPD = f"""listen=YES
background=NO
anonymous_enable=YES
no_anon_password=YES
ftp_username=nobody
anon_root={_FILES}
secure_chroot_dir=/run/sshd
pasv_min_port=50000
pasv_max_port=59999
max_per_ip=0
isolate_network=NO
seccomp_sandbox=NO
"""
_LISTENERS = (
    "import signal, socket, sys; held = [socket.create_server(('', int(port))) for port in sys.argv[1:]];"
    " signal.pause()"
)
_TEXT = b"<p>A page of plain words, which no rule has reason to object to.</p>\n"


def publish(rig: LabRig, size: int) -> str:
    """A file that the web and FTP servers offer. Returns its path there."""
    path = rig.file(f"files/{size}.html")
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((_TEXT * (size // len(_TEXT) + 1))[:size])
        for each in (path, path.parent, path.parent.parent):
            each.chmod(0o755)
    return f"/{path.name}"


def web(rig: LabRig, node: Node, threads: int = _THREADS) -> AbstractContextManager[None]:
    return _apache(rig, node, WEB_PORT, threads, (), "")


def modsecurity(rig: LabRig, node: Node, threads: int) -> AbstractContextManager[None]:
    node.run(f"mkdir -p -m 777 {Node.folder}/modsecurity")
    return _apache(rig, node, WEB_PORT, threads, ("unique_id", "security2"), _MODSECURITY)


def need_modsecurity(rig: LabRig) -> str:
    """Its version, and the rule set's."""
    if not ((_MODULES / "mod_security2.so").exists() and _RULE_SET.exists()):
        raise LabError(f"the lab lacks libapache2-mod-security2 or modsecurity-crs; {rig.advice}")
    rules = sum(file.read_text().count("\nSecRule ") for file in _RULE_SET.glob("*.conf"))
    module, rule_set = rig.firewall.run("dpkg-query -W libapache2-mod-security2 modsecurity-crs").split()[
        1:4:2
    ]
    return f"{module}, blocking, with the whole Core Rule Set {rule_set} ({rules} rules, paranoia level 1)"


def proxy(rig: LabRig) -> AbstractContextManager[None]:
    """Apache as a forward proxy for HTTP and FTP, on the firewall."""
    return _apache(
        rig, rig.firewall, PROXY_PORT, _THREADS, ("proxy", "proxy_http", "proxy_ftp"), "ProxyRequests On\n"
    )


def ftp(rig: LabRig, node: Node) -> AbstractContextManager[None]:
    return rig.serving(node, 21, "vsftpd", node.put("vsftpd.conf", _VSFTPD.encode()))


def iperf3(rig: LabRig, node: Node, port: int) -> AbstractContextManager[None]:
    return rig.serving(node, port, "iperf3", "--server", "--interval", "0", "--port", str(port))


def listeners(rig: LabRig, node: Node, *ports: int) -> AbstractContextManager[None]:
    """Open ports with nothing behind them, for a scanner to find."""
    return rig.serving(node, ports[-1], os.path.realpath(sys.executable), "-Ic", _LISTENERS, *map(str, ports))


def _apache(
    rig: LabRig, node: Node, port: int, threads: int, modules: tuple[str, ...], settings: str
) -> AbstractContextManager[None]:
    name = f"apache-{node.name}-{port}"
    loading = (
        f"LoadModule {each}_module {_MODULES}/mod_{each}.so\n"
        for each in ("mpm_event", "authz_core", *modules)
    )
    own = f"Listen 0.0.0.0:{port}\nPidFile {Node.folder}/{name}.pid"
    text = "".join((*loading, own, _APACHE.format(threads=threads), settings))
    rig.file(f"{name}.pid").unlink(missing_ok=True)
    path = node.put(f"{name}.conf", text.encode())
    return rig.serving(node, port, "apache2", "-DFOREGROUND", "-d", Node.folder, "-f", path)
