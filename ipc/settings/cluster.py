"""Settings for more than one machine, and for engines that are discovered rather than listed."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from ipc.settings.kinds import PATH, SECRET

Text = Annotated[str, Meta(min_length=1)]
Floor = Annotated[int, Meta(ge=0)]

# The routes on which TensorRT-LLM's workers register themselves. They send no credentials.
REGISTRATION_PATHS = ("/set", "/get", "/expire", "/delete", "/get_prefix")


class ClusterSettings(Struct, frozen=True, kw_only=True):
    """The `cluster` section."""

    etcd: Annotated[tuple[str, ...], Meta(description="etcd's client URLs. Makes this fleet a node of a cluster.")] = ()
    etcd_ca_file: Annotated[
        str | None, Meta(description="PEM certificates to trust for an https:// etcd.", extra=PATH)
    ] = None
    etcd_cert_file: Annotated[str | None, Meta(description="A PEM client certificate for etcd.", extra=PATH)] = None
    etcd_key_file: Annotated[str | None, Meta(description="Its PEM key, unless that file holds it.", extra=PATH)] = None
    etcd_user: Annotated[Text | None, Meta(description="A user name, for an etcd with authentication on.")] = None
    etcd_password: Annotated[str | None, Meta(description="That user's password.", extra=SECRET)] = None
    coordinator_url: Annotated[
        Text | None, Meta(description="Joins another fleet with no etcd: its `HOST:PORT`, with its `cluster.port`.")
    ] = None

    name: Annotated[
        str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$", description="The cluster's name, and its part of etcd.")
    ] = "default"
    secret: Annotated[
        str | None,
        Meta(description="16 characters or more, the same on every node. Needed beyond loopback.", extra=SECRET),
    ] = None
    secret_file: Annotated[str | None, Meta(description="A file that holds that secret.", extra=PATH)] = None
    advertise: Annotated[
        Text | None,
        Meta(description="This machine's address for other nodes. By default, the one that it reaches etcd from."),
    ] = None
    port: Annotated[
        int,
        Meta(
            ge=0,
            le=65000,
            description="The first port for other nodes; generators take the next ones. 0: free ones. "
            "With no etcd, setting it lets other fleets join this one.",
        ),
    ] = 0
    allow: Annotated[
        tuple[str, ...], Meta(description="The networks that other nodes may connect from. By default, any.")
    ] = ()
    lease_seconds: Annotated[
        int, Meta(ge=2, le=600, description="Seconds for which etcd keeps the registrations of a silent node.")
    ] = 10

    kubernetes_selector: Annotated[
        Text | None, Meta(description="A label selector for the EndpointSlices of engines.")
    ] = None
    kubernetes_prefill_selector: Annotated[Text | None, Meta(description="The same, for prefill engines.")] = None
    kubernetes_decode_selector: Annotated[Text | None, Meta(description="The same, for decode engines.")] = None
    kubernetes_namespace: Annotated[
        Annotated[str, Meta(pattern=r"^[a-z0-9][a-z0-9-]{0,62}$")] | None,
        Meta(description="Where those are. By default, the pod's namespace or the kubeconfig's."),
    ] = None
    kubernetes_port_name: Annotated[Text, Meta(description="The engines' port, where a Service has more than one.")] = (
        "http"
    )
    kubeconfig_file: Annotated[
        str | None,
        Meta(description="A kubeconfig. By default the pod's service account, else `$KUBECONFIG`.", extra=PATH),
    ] = None

    trtllm_uri: Annotated[
        Text | None,
        Meta(description="Where TensorRT-LLM's workers register: `etcd://HOST:PORT`, or this fleet's `http://` URL."),
    ] = None
    trtllm_name: Annotated[str | None, Meta(description="Their `cluster_name`. By default, `cluster.name`.")] = None
    trtllm_schedule_style: Annotated[
        Literal["context_first", "generation_first"],
        Meta(description="Whether their prefill or decode is asked first."),
    ] = "context_first"
    trtllm_auth_key: Annotated[str | None, Meta(description="Their key for disaggregated requests.", extra=SECRET)] = (
        None
    )

    engine_api_key: Annotated[str | None, Meta(description="The key that discovered engines expect.", extra=SECRET)] = (
        None
    )
    min_prefill: Annotated[Floor, Meta(description="Healthy prefill workers that the fleet needs to be ready.")] = 0
    min_decode: Annotated[Floor, Meta(description="Healthy decode workers that the fleet needs to be ready.")] = 0

    @property
    def active(self) -> bool:
        """False for a fleet that needs none of `coordinator.cluster`."""
        return self.finds_workers or self.is_node or bool(self.min_prefill or self.min_decode)

    @property
    def is_node(self) -> bool:
        """It shares a coordinator, workers and an id space with other fleets."""
        return bool(self.etcd or self.coordinator_url or self.port)

    @property
    def finds_workers(self) -> bool:
        """Workers come from elsewhere, so there is no default generator."""
        return bool(self.etcd or self.coordinator_url or self.trtllm_uri or self.on_kubernetes)

    @property
    def on_kubernetes(self) -> bool:
        return bool(self.kubernetes_selector or self.kubernetes_prefill_selector or self.kubernetes_decode_selector)

    @property
    def takes_registrations(self) -> bool:
        return bool(self.trtllm_uri and self.trtllm_uri.startswith("http"))


class NodeSettings(Struct, frozen=True, kw_only=True):
    """What a node settled on before its first child started."""

    id: int  # the node field of request ids
    token: str  # says whose claim on that id it is; not a secret
    boot_id: str = field(name="life")  # differs with every start of the fleet
    address: str  # the IP address that other nodes reach it at
    link_port: int
    proxy_url: str
    state_dir: str
    generated_models: tuple[str, ...] = ()  # those that its frontends can send to generators


class LinkSettings(Struct, frozen=True, kw_only=True):
    """A frontend's part in a cluster. Its link always goes to its own node's coordinator, which relays it."""

    secret: str = ""  # for the proxies of other nodes
    # The coordinator's routes that the public port serves too.
    forwarded_paths: tuple[str, ...] = ()
