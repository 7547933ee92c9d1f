"""Model fetching against a stand-in hub, and the checks that need no runtime."""

import hashlib
import json
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants

from fleet.generator.engines import catalog
from fleet.generator.engines.catalog import check_engine
from fleet.generator.errors import ModelError
from fleet.generator.fetch import fetch_model, find_model
from tests.support.fleet import Fleet
from tests.support.tiny_encoder import write_tiny_encoder
from tests.support.tiny_model import write_tiny_model

COMMIT = "c0ffee" + "0" * 34
OLD_COMMIT = "decade" + "0" * 34
COMMITS = {"main": COMMIT, COMMIT: COMMIT, "v1.0": OLD_COMMIT, "refs/pr/7": OLD_COMMIT, OLD_COMMIT: OLD_COMMIT}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves two commits of acme/tiny, and yields the paths that were asked for."""
    folder, asked = write_tiny_model(tmp_path / "hub", weights=True, shards=2, intermediate_size=4096), []
    for name in ("modeling_tiny.py", "pytorch_model.bin", "consolidated.safetensors"):
        (folder / name).write_text("not wanted")
    folders = {COMMIT: folder, OLD_COMMIT: write_tiny_model(tmp_path / "old", weights=True, num_hidden_layers=1)}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(path := urlsplit(self.path).path)
            status, body, headers = 404, b"{}", {"x-error-code": "RepoNotFound"}
            listing = re.fullmatch("/api/models/acme/tiny(?:/revision/([^/]+))?", path)
            download = re.fullmatch("/acme/tiny/resolve/([^/]+)/(.+)", path)
            match = listing or download
            commit = match and COMMITS.get(unquote(match[1] or "main"))
            if match and not commit:
                headers = {"x-error-code": "RevisionNotFound"}
            elif listing:
                files = [{"rfilename": str(file.relative_to(folders[commit]))} for file in folders[commit].rglob("*.*")]
                status, body, headers = 200, json.dumps({"id": "acme/tiny", "siblings": files}).encode(), {}
            elif download:
                status, body = 200, (folders[commit] / download[2]).read_bytes()
                headers = {"x-repo-commit": commit, "etag": hashlib.sha256(body).hexdigest()}
            self.send_response(status)
            for name, value in {**headers, "content-length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("CACHE_DIRECTORY", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HOME", "HF_HUB_CACHE"):
            monkeypatch.delenv(name, raising=False)
        yield asked
        server.shutdown()


def test_it_downloads_only_what_is_needed_and_then_needs_no_network(hub, tmp_path):
    assert (find_model("acme/tiny", weights=False), hub) == (None, [])
    folder, reports = fetch_model("acme/tiny", weights=False), []
    assert folder.is_relative_to(tmp_path / "cache") and {file.suffix for file in folder.iterdir()} == {".json"}
    assert fetch_model("acme/tiny", weights=True, progress=reports.append) == folder
    others = sorted(file.name for file in folder.iterdir() if file.suffix != ".json")
    assert others == ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
    assert reports[-1].startswith("downloading acme/tiny: model-00002") and reports[-1].endswith(" MB")
    hub.clear()
    assert (fetch_model("acme/tiny", weights=True), hub) == (folder, [])

    (folder / others[1]).unlink()
    assert find_model("acme/tiny", weights=True) is None


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/7", OLD_COMMIT])
def test_a_revision_is_downloaded_and_cached_apart_from_the_main_branch(hub, revision):
    def layers(model):
        return json.loads((fetch_model(model, weights=True) / "config.json").read_text())["num_hidden_layers"]

    assert layers("acme/tiny") == 2
    assert find_model(f"acme/tiny@{revision}", weights=True) is None
    assert layers(f"acme/tiny@{revision}") == 1
    hub.clear()
    assert [layers("acme/tiny"), layers(f"acme/tiny@{revision}")] == [2, 1]
    assert hub == []


def test_an_unknown_revision_is_named_even_when_the_main_branch_is_cached(hub):
    fetch_model("acme/tiny", weights=False)
    with pytest.raises(ModelError, match=r"^the model acme/tiny has no branch, tag or commit 'v9' on the hub$"):
        fetch_model("acme/tiny@v9", weights=False)


def test_a_fleet_serves_a_revision_under_the_name_as_written(hub, tmp_path):
    fetch_model("acme/tiny@v1.0", weights=False)
    with Fleet(tmp_path, "--model", "acme/tiny@v1.0", "--engine", "sim", env={"HF_HUB_OFFLINE": "1"}) as fleet:
        reply = fleet.openai().completions.create(model="acme/tiny@v1.0", prompt="a", max_tokens=2)
    assert reply.usage.completion_tokens == 2


def test_an_embedding_model_comes_with_its_pooling_even_if_another_program_cached_it_without(hub, tmp_path):
    write_tiny_encoder(tmp_path / "hub")
    folder = fetch_model("acme/tiny", weights=True)
    for name in ("1_Pooling/config.json", "modules.json"):
        (folder / name).unlink()
        assert find_model("acme/tiny", weights=True) is None
        assert (fetch_model("acme/tiny", weights=True) / name).exists()
    assert find_model("acme/tiny", weights=True) == folder


def test_of_a_pipeline_it_downloads_one_set_of_safetensors_for_each_component(hub, tmp_path):
    wanted = {"unet/config.json", "unet/model.safetensors", "vae/config.json", "vae/model.fp16.safetensors"}
    wanted |= {"tokenizer/tokenizer_config.json", "tokenizer/merges.txt"}
    unwanted = {"unet/model.fp16.safetensors", "unet/model.non_ema.safetensors", "unet/model.bin", "unet/unet.py"}
    for name in (*wanted, *unwanted, "vae_onnx/config.json"):
        (tmp_path / "hub" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "hub" / name).write_text(name)
    index = {name: ["diffusers", "Part"] for name in ("unet", "vae", "tokenizer", "../outside")}
    (tmp_path / "hub/model_index.json").write_text(json.dumps(index | {"safety_checker": [None, None]}))

    def files(folder):
        return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} - {"model_index.json"}

    assert files(fetch_model("acme/tiny", weights=False)) == set()
    assert find_model("acme/tiny", weights=True) is None
    folder = fetch_model("acme/tiny", weights=True)
    assert (files(folder), find_model("acme/tiny", weights=True)) == (wanted, folder)
    (folder / "vae/model.fp16.safetensors").unlink()
    with pytest.raises(ModelError, match=r"has no vae/\*\.safetensors"):
        fetch_model(str(folder), weights=True)


def test_a_pipeline_asks_for_the_extra_that_it_needs(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda package: package != "diffusers")
    with pytest.raises(ModelError, match="install Fleet with its `diffusers` extra"):
        catalog.import_engine("onnx", "image")


def test_a_module_outside_the_model_s_folder_is_refused(tmp_path):
    folder = write_tiny_encoder(tmp_path)
    (folder / "modules.json").write_text('[{"type": "Pooling", "path": "../other"}]')
    with pytest.raises(ModelError, match=r"cannot read .*modules\.json"):
        fetch_model(str(folder), weights=True)


def test_an_unknown_model_gets_one_line(hub):
    with pytest.raises(ModelError, match=r"^'acme/nope' is neither a folder nor a model on the hub[^\n]*$"):
        fetch_model("acme/nope", weights=True)


def test_a_folder_is_checked_for_what_the_engine_needs(tmp_path):
    folder = write_tiny_model(tmp_path / "a model@v1")
    assert fetch_model(str(folder), weights=False) == fetch_model(str(folder), weights=None) == folder
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        fetch_model(str(folder), weights=True)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(ModelError, match="in the same folder"):
        fetch_model(str(folder), weights=True)
    with pytest.raises(ModelError, match="is a file"):
        fetch_model(str(folder / "config.json"), weights=False)


@pytest.mark.parametrize(
    "model",
    ["", "/no/such/folder", "./typo", "a/b/c", "https://host/a", "a\0b", "x" * 5000, "a/b@", "a/b@v1@v2", "a/b@v/../w"],
)
def test_what_can_be_no_hub_id_is_refused_with_no_request(hub, model):
    with pytest.raises(ModelError, match="neither a folder nor a hub id"):
        fetch_model(model, weights=True)
    assert hub == []


@pytest.mark.parametrize(
    ("engine", "options", "cause"),
    [
        ("onxx", {}, "use diffusers, onnx, sim, transformers or package.module:Class"),
        ("no_such_package.engine:Engine", {}, "needs the package 'no_such_package'"),
        ("sim", {"decode_tokens_per_sec": 5}, "did you mean 'decode_tokens_per_second'"),
        ("sim", {"decode_tokens_per_second": 0}, "decode_tokens_per_second"),
        ("onnx", {"threads": "many"}, "threads"),
    ],
)
def test_a_bad_engine_choice_is_named(engine, options, cause):
    with pytest.raises(ModelError, match=cause):
        check_engine(engine, options)


def test_checking_a_choice_imports_no_runtime():
    code = (
        "import sys, fleet.generator.fetch, fleet.generator.engines.catalog as catalog;"
        "catalog.check_engine('onnx', {'threads': '2'});"
        "print({'numpy', 'onnxruntime', 'torch', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
