import codecs
import re
from pathlib import Path

import pytest
import trustme
from click.testing import CliRunner

from fleet.cli.main import main
from fleet.launcher.entry import PresetEntry
from fleet.schema.fields import describe_type, fields_of
from fleet.schema.secrets import looks_secret
from fleet.schema.settings import DEFAULT_MODEL, KeyEntry, Settings
from fleet.schema.tree import SettingsError
from fleet.schema.workers import EngineCommand, Upstream
from fleet.settings import directories, reference
from fleet.settings.load import load, load_address, model_source
from fleet.settings.sources import Sources
from tests.support.paths import ROOT

CLEAN = """\
http_workers: 4
port: 9000
dp_aware: true
drain_timeout: 1.5
upstreams:
  - gpu-1:8300-8301
  - url: https://gpu-2/v1/
    models: [llama]
log:
  level: debug
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content="", flags=None, name="fleet.yaml", **variables):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with monkeypatch.context() as patch:
            for variable, value in variables.items():
                patch.setenv(variable, value)
            return load(Sources.gather(flags or {}, name))

    return read


def error_of(read, *arguments, **variables):
    with pytest.raises(SettingsError) as caught:
        read(*arguments, **variables)
    return str(caught.value)


def test_a_clean_file(read):
    loaded = read(CLEAN)
    settings = loaded.settings
    assert (settings.http_workers, settings.port, settings.drain_timeout, settings.log.level) == (4, 9000, 1.5, "debug")
    assert [(worker.id, worker.url, worker.dp_aware, worker.models) for worker in loaded.upstreams] == [
        ("gpu-1:8300", "http://gpu-1:8300", True, ()),
        ("gpu-1:8301", "http://gpu-1:8301", True, ()),
        ("gpu-2:443", "https://gpu-2:443", True, ("llama",)),
    ]


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.rstrip(),
        CLEAN.replace(" ", "\xa0"),
        f"---\n{CLEAN}...\n---\n",
        CLEAN.replace(": ", ":\t").replace("\n", "\t# note\n"),
        re.sub(r": ([\w.]+)\n", r': "\1"\n', CLEAN),
        CLEAN.replace("true", "Yes").replace("debug", "DEBUG").replace("9000", "9_000").replace(": 4", ": 4.0"),
        CLEAN.replace("_", "-").replace("upstreams", "upstream").replace("[llama]", "llama"),
        CLEAN + "limits:\nengines:\naliases: {}\n",
        "x-shared: &shared {models: [llama]}\n" + CLEAN.replace("models: [llama]", "<<: *shared"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(read, saved):
    assert read(saved).settings == read(CLEAN).settings


def test_text_is_never_taken_for_a_number_or_a_boolean(read):
    settings = read(
        "aliases: {no: 1.10, on: 12:30}\napi_keys: [0123]\nengine_options: {a: no, b: 2, c: '2', d: 1e3}"
    ).settings
    assert settings.aliases == {"no": "1.10", "on": "12:30"}
    assert settings.api_keys[0].key == "0123"
    assert settings.engine_options == {"a": "no", "b": 2, "c": "2", "d": 1000.0}
    assert read("port: 010").settings.port == 10


ENGINE = "engines:\n- name: e\n  command: [x, '{port}']\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("port: 1\nhttp_wrokers: 2", "fleet.yaml:2: unknown setting 'http_wrokers'; did you mean 'http_workers'?"),
        ("log:\n  levl: info", "fleet.yaml:2: unknown setting 'levl' in log; did you mean 'level'?"),
        ("tls_cert: a", "did you mean 'http.tls_cert'?"),
        ("upstreams:\n- url: a\n  modles: [b]", "fleet.yaml:3: unknown setting 'modles' in upstreams[0]; did you mean"),
        ("port: 1\nhost: a\nport: 2", "fleet.yaml:3: 'port' is set twice; it is also at fleet.yaml:1"),
        ("http_workers: 32", "fleet.yaml:1: http_workers must be a whole number from 1 to 31, not '32'"),
        ("port: 8.000", "port must be a whole number"),
        ("drain_timeout: .nan", "drain_timeout must be a number"),
        ("precision: fp8", "precision must be one of fp32, int8, not 'fp8'"),
        ("log:\n\tlevel: info", "fleet.yaml:2: not valid YAML: YAML is indented with spaces"),
        ("upstreams: [a,\n", "fleet.yaml:2: not valid YAML"),
        ("- a\n- b", "fleet.yaml:1: the file must be a map"),
        ("port: 1\n---\nport: 2", "fleet.yaml:3: a second YAML document"),
        (b"host: a\n# caf\xe9\n", "fleet.yaml:2: this is not UTF-8"),
        (CLEAN.encode("utf-16-be"), "fleet.yaml:1: it holds a control character; save the file as UTF-8"),
        (CLEAN.encode("utf-32"), "save the file as UTF-8"),
        ("timeouts: {first_token: soon}", "not 'soon'"),
        ("a: &a [*a]", "nested or repeated too much"),
        ("- " * 1500, "nested too deeply"),
        ("host: 0.0.0.0:8000", "fleet.yaml:1: host must be a host name or an IP address"),
        (ENGINE + "  host: http://gpu-1", "fleet.yaml:4: host must be a host name or an IP address"),
        ("port: 8001", "port and coordinator_port are both 8001"),
        ("upstreams: [localhost:8000]", "is this fleet's own address"),
        ("upstreams:\n- a:1\n- ftp://b", "fleet.yaml:3: 'ftp://b' is not an engine address"),
        ("upstreams: [a:1]\ndecode: [a:1]", "fleet.yaml:2: a:1 is also at fleet.yaml:1"),
        ("upstreams: [a:1, a:1@0]", "one rank of an engine that is also listed as a whole"),
        ("upstreams: [{url: a, api_key_env: NO_SUCH_VARIABLE}]", "api_key_env names is not set"),
        ("upstreams: [{url: a, ca_file: fleet.yaml}]", "holds no PEM certificate"),
        ("prefill: [a]", "need decode engines"),
        ("prefill_generators: 1", "need decode_generators"),
        ("aliases: {a: b, b: c}", "must name a model"),
        ("api_keys:\n", "api_keys has no value"),
        ("api_keys_file: missing", "No such file"),
        ("http: {tls_key: a}", "needs http.tls_cert"),
        ("engines: [{name: e}]", "engines[0] needs `command`"),
        ("engines: [{name: e, command: [x]}]", "put {port} in the command"),
        ("engines: [{name: e, command: x 'a, port: 1}]", "a quote that is not closed"),
        (ENGINE + "  replicas: 2\n  devices: [0, 1, 2]", "fleet.yaml:5: 3 devices do not split among 2 replicas"),
        (ENGINE + "  port: 8001", "needs port 8001, which the coordinator has"),
        (ENGINE + ENGINE.partition("\n")[2], "fleet.yaml:4: two processes or workers would be named e-0"),
    ],
)
def test_a_mistake_gets_its_place_and_its_cause(read, text, message):
    assert message in error_of(read, text)


def test_an_empty_setting_has_its_default_whatever_its_name(read):
    assert read("timeouts:\n  first_token:\n  headers:\nstore:\n  url:\n").settings == read().settings


@pytest.mark.parametrize("struct", [Settings, KeyEntry, Upstream, EngineCommand, PresetEntry])
def test_no_secret_or_path_is_left_undeclared(struct):
    top = list(fields_of(struct).values())
    nested = [inner for outer in top if outer.section for inner in fields_of(outer.section).values()]
    for field in top + nested:
        if field.name.endswith(("_file", "_dir")):
            assert field.kind == "path", field.name
        elif looks_secret(field.name) and describe_type(field.type).startswith("text"):
            assert field.kind in ("secret", "path"), field.name


def test_flags_win_over_variables_and_variables_over_the_file(read):
    text = "port: 1\nhttp_workers: 1\nhost: '::1'\nupstreams: [a]\nlog: {level: error, access: true}"
    loaded = read(
        text, {"port": "3", "upstream": ("b", "c")}, FLEET_PORT="2", FLEET_HTTP_WORKERS="2", FLEET_LOG_LEVEL="debug"
    )
    settings = loaded.settings
    assert (settings.port, settings.http_workers, settings.host) == (3, 2, "::1")
    assert (settings.log.level, settings.log.access) == ("debug", True)
    assert [worker.id for worker in loaded.upstreams] == ["b:80", "c:80"]
    assert error_of(read, "", {"port": "x"}).startswith("--port: ")
    assert error_of(read, FLEET_PORT="x").startswith("FLEET_PORT: ")


@pytest.mark.parametrize(
    "value", ["[::1]:1,2 b:3", "[::1]:1,2,b:3", "[::1]:1-2, http://b:3", "['[::1]:1-2', {url: 'b:3'}]"]
)
def test_a_variable_holds_a_list(read, value):
    assert [worker.id for worker in read(FLEET_UPSTREAM=value).upstreams] == ["[::1]:1", "[::1]:2", "b:3"]


def test_stray_variables_are_no_errors(read):
    loaded = read(FLEET_HTTP_WORKER="3", FLEET_PORT="tcp://10.0.0.1:80", FLEET_SERVICE_HOST="10.0.0.1", FLEET_MODEL="")
    assert loaded.settings == read().settings
    assert loaded.warnings == ["FLEET_HTTP_WORKER is not a setting and is ignored; did you mean FLEET_HTTP_WORKERS?"]


@pytest.mark.parametrize(
    ("text", "generators"),
    [
        ("", 1),
        ("upstreams: a", 0),
        ("cluster: {etcd: localhost}", 0),
        (ENGINE, 0),
        ("decode_generators: 1", 0),
        ("upstreams: a\nmodel: m", 1),
    ],
)
def test_other_workers_turn_the_default_generator_off(read, text, generators):
    assert read(text).settings.generators == generators
    assert read().settings.model == DEFAULT_MODEL


def test_a_relative_path_starts_where_it_was_written(read, tmp_path):
    (tmp_path / "etc/tiny").mkdir(parents=True)
    loaded = read("run_dir: run\nmodel: tiny", {"state-dir": "state"}, name="etc/fleet.yaml")
    assert (loaded.settings.run_dir, loaded.settings.state_dir) == (f"{tmp_path}/etc/run", f"{tmp_path}/state")
    assert (loaded.settings.model, model_source(loaded)) == ("tiny", f"{tmp_path}/etc/tiny")


def test_a_fleet_is_found_despite_a_mistake_elsewhere_in_its_file():
    assert load_address(Sources(config="/fleet.yaml", text="port: 7\nrun_dir: r\nnonsense: 1")) == ("/r", 7)


def test_default_directories_differ_per_port_and_follow_systemd(monkeypatch):
    assert directories.default_run_dir(1) != directories.default_run_dir(2)
    monkeypatch.setenv("RUNTIME_DIRECTORY", "/run/llm:/run/other")
    monkeypatch.setenv("STATE_DIRECTORY", "/var/lib/llm")
    assert (directories.default_run_dir(1), directories.default_state_dir(1)) == (
        Path("/run/llm/1"),
        Path("/var/lib/llm"),
    )


def test_warnings(read):
    assert "counts once" in read("upstreams: [localhost:1, 'http://127.0.0.1:1/v1']").warnings[0]
    assert "no API keys" in read("host: 0.0.0.0").warnings[0]
    assert not read("host: 0.0.0.0", FLEET_API_KEY="k").warnings


def test_keys_come_from_everywhere_and_keep_their_names(read, tmp_path):
    (tmp_path / "keys").write_bytes(codecs.BOM_UTF8 + b"# team\r\nsecond  # Bo's\r\n\r\nfirst\r\n")
    keys = read("api_keys_file: keys", FLEET_API_KEYS="first,123").settings.api_keys
    assert [key.key for key in keys] == ["first", "123", "second"]
    assert len({key.name for key in keys}) == 3
    assert read("api_keys: [second]").settings.api_keys == keys[2:]

    (tmp_path / "keys").write_text("- {name: bo, key: old, max_in_flight: 2}\n- {name: bo, key: new, max_in_flight: 2}")
    assert [(key.name, key.max_in_flight) for key in read("api_keys_file: keys").settings.api_keys] == [("bo", 2)] * 2
    (tmp_path / "keys").write_text("# none yet\n")
    assert "holds no API key" in error_of(read, "api_keys_file: keys")


def test_a_tls_key_must_belong_to_its_certificate(read, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("a").cert_chain_pems[0].write_to_path(tmp_path / "cert")
    authority.issue_cert("a").private_key_pem.write_to_path(tmp_path / "key")
    assert "does not belong to" in error_of(read, "http: {tls_cert: cert, tls_key: key}")


def check(text, *flags):
    Path("fleet.yaml").write_text(text)
    return CliRunner().invoke(main, ["check", "-c", "fleet.yaml", *flags])


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("api_keys: [hush1, {name: a, key: hush2}]\nadmin_token: hush3\nkv_transfer: {secret: hush4}", 0),
        ("upstreams: [{url: a, api_key: hush}]\nstore: 'postgresql://me:hush@db/x?password=hush'", 0),
        ("engines: [{name: e, command: [x, '{port}', --api-key, hush, --hf-token=hush], env: {HF_TOKEN: hush}}]", 0),
        ("api_keys: ['hush hush']", 2),
        ("api_keys: [{hush: 1}]", 2),
        ("api_keys: [{key: [hush]}]", 2),
        ("admin_token: 'hush", 2),
        ("admin_token: *hush", 2),
        ("admin_token: !hush", 2),
        ("upstreams: [{url: a, api_key:hush}]", 2),
        ("upstreams: ['http://me:hush@a']", 2),
        ("store: 'mysql://me:hush@db'", 2),
    ],
)
def test_check_never_shows_a_secret(read, text, code):
    result = check(text, "--generators", "0")
    assert (result.exit_code, "hush" in result.output) == (code, False), result.output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("upstreams: a\npolicy: cache_awar", "fleet.yaml:2: .*cache_aware"),
        ("upstreams: a\nrouting:\n  models:\n    m: no.such:Policy", "fleet.yaml:4: "),
        ("port: 1\nengine: onyx", "fleet.yaml:2: .*onnx"),
        ("port: 1\nmodel: ./missing", "fleet.yaml:2: .*neither a folder"),
    ],
)
def test_check_tries_policies_engines_and_models(read, text, message):
    result = check(text)
    assert result.exit_code == 2 and re.match(f"Error: {message}", result.output), result.output


def test_version():
    assert re.fullmatch(r"fleetctl, version \d+\.\d+\S*\n", CliRunner().invoke(main, ["--version"]).output)


DOCS = ROOT / "docs"


def test_the_settings_page_is_current():
    page = (DOCS / "reference/settings.md").read_text()
    assert page == reference.regenerate(page), "run: python -m fleet.settings.reference docs/reference/settings.md"
