"""Discovery, RBAC and the manifests against a real kube-apiserver. No pod runs: there is no kubelet."""

import base64
import copy
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import trustme
import yaml

import fleet.deploy
from coordinator.cluster.discovery.kubeconfig import find_access
from tests.support.cluster import complete, kill_coordinator, steady_load, wait_for_workers
from tests.support.engine import Engine
from tests.support.etcd_server import EtcdServer
from tests.support.fleet import FLEETCTL, Fleet, free_port, wait_until

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]

MANIFESTS = Path(fleet.deploy.__file__).with_name("kubernetes")
OBJECTS = {one["kind"]: one for path in MANIFESTS.glob("*.yaml") for one in yaml.safe_load_all(path.read_text())}
CONFIG = yaml.safe_load(OBJECTS["ConfigMap"]["data"]["fleet.yaml"])
NAMESPACE = "serving"
SLICES = f"/apis/discovery.k8s.io/v1/namespaces/{NAMESPACE}/endpointslices"


class ApiServer:
    def __init__(self, directory, etcd):
        self.directory, self.etcd, self.port = directory, etcd, free_port()
        self.url, self.authority = f"https://127.0.0.1:{self.port}", trustme.CA()
        self.authority.cert_pem.write_to_path(directory / "ca.crt")
        identity = self.authority.issue_cert("127.0.0.1")
        identity.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        identity.private_key_pem.write_to_path(directory / "accounts.key")
        (directory / "tokens.csv").write_text("admin-token,admin,1,system:masters\n")
        self.admin = self.client("admin-token")

    def client(self, token):
        tls = ssl.create_default_context(cafile=self.directory / "ca.crt")
        headers = {"authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, verify=tls, headers=headers, timeout=30, trust_env=False)

    def start(self):
        here = self.directory
        options = {
            "etcd-servers": self.etcd.url,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "endpoint-reconciler-type": "none",
            "secure-port": self.port,
            "tls-cert-file": here / "server.pem",
            "tls-private-key-file": here / "server.pem",
            "client-ca-file": here / "ca.crt",
            "token-auth-file": here / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": here / "accounts.key",
            "service-account-signing-key-file": here / "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/24",
        }
        with (here / "apiserver.log").open("ab") as log:
            command = ["kube-apiserver", *(f"--{name}={value}" for name, value in options.items())]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)

        def ready():
            assert self.process.poll() is None, (here / "apiserver.log").read_text()[-3000:]
            return self.admin.get("/readyz").status_code == 200

        wait_until(ready, "kube-apiserver", timeout=120)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def create(self, item, **query):
        group = "api" if item["apiVersion"] == "v1" else "apis"
        path = f"/{group}/{item['apiVersion']}/namespaces/{NAMESPACE}/{item['kind'].lower()}s"
        return self.admin.post(path, json=item, params={"fieldValidation": "Strict", **query})

    def token(self, account):
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": {}}
        reply = self.admin.post(f"/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{account}/token", json=request)
        return reply.json()["status"]["token"]

    def kubeconfig(self, path, user):
        cluster = {"server": self.url, "certificate-authority": str(self.directory / "ca.crt")}
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u", "namespace": NAMESPACE}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
        }
        path.write_text(yaml.safe_dump(config))
        return str(path)

    def publish(self, pod, engine, role="any", **conditions):
        """What the EndpointSlice controller would write for a Service with one pod."""
        item = {
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"name": pod, "labels": {"fleet-role": role}},
            # The API refuses loopback in an IPv4 slice.
            "addressType": "FQDN",
            "ports": [{"name": "http", "port": engine.port}],
            "endpoints": [{"addresses": ["127.0.0.1"], "conditions": conditions, "targetRef": {"name": pod}}],
        }
        headers = {"content-type": "application/apply-patch+yaml"}
        reply = self.admin.patch(f"{SLICES}/{pod}?fieldManager=test", content=yaml.safe_dump(item), headers=headers)
        assert reply.is_success, reply.text


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kubernetes")
    with EtcdServer(directory / "etcd") as etcd:
        server = ApiServer(directory, etcd)
        try:
            server.start()
            labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
            server.admin.post("/api/v1/namespaces", json={"metadata": {"name": NAMESPACE, "labels": labels}})
            server.created = {kind: server.create(item) for kind, item in OBJECTS.items()}
            yield server
        finally:
            server.kill()


def test_the_manifests_are_valid_and_their_pod_meets_the_restricted_standard(api):
    for kind, reply in api.created.items():
        assert (kind, reply.status_code, reply.headers.get("warning")) == (kind, 201, None), reply.text
    spec = copy.deepcopy(OBJECTS["StatefulSet"]["spec"]["template"]["spec"])
    spec["volumes"].append({"name": "state", "persistentVolumeClaim": {"claimName": "state-fleet-0"}})
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "fleet-0"}, "spec": spec}
    assert api.create(pod, dryRun="All").status_code == 201
    assert spec["terminationGracePeriodSeconds"] > CONFIG["drain_timeout"] + 5
    del spec["securityContext"]
    assert api.create(pod, dryRun="All").status_code == 403


def test_the_service_account_may_list_slices_here_and_nothing_else(api):
    with api.client(api.token("fleet")) as account:
        wait_until(lambda: account.get(SLICES).status_code == 200, "the role to take effect")
        for path in (f"/api/v1/namespaces/{NAMESPACE}/{kind}" for kind in ("secrets", "pods", "configmaps")):
            assert account.get(path).status_code == 403
        assert account.get(SLICES.replace(NAMESPACE, "default")).status_code == 403
        assert account.delete(SLICES).status_code == 403


def test_a_pods_account_and_a_client_certificate_both_reach_the_api(api, tmp_path):
    def lists(access):
        with httpx.Client(verify=access.tls, headers=access.headers(), trust_env=False) as client:
            return client.get(access.server + SLICES).status_code == 200 and access.namespace == NAMESPACE

    files = {"ca.crt": (api.directory / "ca.crt").read_text(), "namespace": NAMESPACE, "token": "expired"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(api.port)}
    in_pod = find_access(None, environment, tmp_path)
    assert not lists(in_pod)
    (tmp_path / "token").write_text(api.token("fleet"))
    assert lists(in_pod)

    identity = api.authority.issue_cert("admin.test", common_name="admin", organization_name="system:masters")
    pems = {"client-certificate-data": identity.cert_chain_pems[0], "client-key-data": identity.private_key_pem}
    user = {name: base64.b64encode(pem.bytes()).decode() for name, pem in pems.items()}
    assert lists(find_access(api.kubeconfig(tmp_path / "kubeconfig", user), {}, tmp_path))


def test_engines_are_discovered_drained_and_kept_through_an_outage(api, tmp_path):
    assert api.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "nobody"}}).is_success
    (tmp_path / "token").write_text(api.token("nobody"))
    kubeconfig = api.kubeconfig(tmp_path / "kubeconfig", {"tokenFile": "token"})
    config = {"cluster": CONFIG["cluster"] | {"kubeconfig_file": kubeconfig}}
    with (
        Engine() as first,
        Engine() as second,
        Engine("other") as decode,
        Fleet(tmp_path, config=config, wait=False) as fleet,
        ThreadPoolExecutor(1) as pool,
    ):
        api.publish("first", first)
        api.publish("second", second, ready=False)
        api.publish("unlabelled", second, role="none")
        wait_until(lambda: "is forbidden" in str(fleet.status()["warnings"]), "status to name the missing right")
        (tmp_path / "token").write_text(api.token("fleet"))
        wait_for_workers(fleet, {"first": "healthy", "second": "starting"})
        fleet.wait_ready()

        released = []
        first.scripts.append(lambda visit: wait_until(lambda: released) and visit.generate())
        running = pool.submit(complete, fleet)
        wait_until(lambda: first.running, "the request to arrive")
        api.publish("second", second, ready=True)
        api.publish("first", first, ready=False, serving=True, terminating=True)
        wait_for_workers(fleet, {"first": "draining", "second": "healthy"})
        assert {complete(fleet).headers["x-fleet-worker"] for _ in range(6)} == {"second"}
        released.append(True)
        assert running.result().headers["x-fleet-worker"] == "first"

        with steady_load(lambda: complete(fleet)):
            api.kill()
            wait_until(lambda: "Kubernetes is unavailable" in str(fleet.status()["warnings"]), "status to say so")
            kill_coordinator(fleet)
        api.start()
        api.admin.delete(f"{SLICES}/first")
        api.publish("decode", decode, role="decode")
        wait_for_workers(fleet, {"second": "healthy", "decode": "healthy"})
        assert {w["id"]: w["role"] for w in fleet.status()["workers"]} == {"second": "any", "decode": "generation"}


def test_the_shipped_settings_are_valid(tmp_path):
    (tmp_path / "fleet.yaml").write_text(OBJECTS["ConfigMap"]["data"]["fleet.yaml"])
    secret = {"FLEET_API_KEYS": "k", "FLEET_ETCD": "etcd:2379", "FLEET_CLUSTER_SECRET": "sixteen characters"}
    env = secret | {"FLEET_CONFIG": str(tmp_path / "fleet.yaml"), "FLEET_CLUSTER_ADVERTISE": "10.0.0.5"}
    checked = subprocess.run([FLEETCTL, "check"], env=env, capture_output=True, text=True, check=False)
    assert (checked.returncode, checked.stderr) == (0, "")
    assert "advertise: 10.0.0.5" in checked.stdout and "http://etcd:2379" in checked.stdout
