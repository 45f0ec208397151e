"""The flows, on a real Prefect server with real workers, all on loopback."""

import base64
import itertools
import json
import os
import re
import shutil
import signal
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from commands import ROOT, commit, get, program, run, running, stale, until
from llamacpp import free_port
from openai import OpenAI
from ruamel.yaml import YAML
from servers import serving, stream_of
from tiny import QUESTIONS
from workspaces import with_models, write_problems

from branchwise.files import fingerprint, read_jsonl
from branchwise.solver.shelf import Shelf
from branchwise.workspace.create import init
from branchwise.workspace.editing import change_params

pytestmark = pytest.mark.slow

POLL_SECONDS = 1  # asked more often, the server takes a core from the stages

STAND_IN = """
import json, os, pathlib, sys, time
name, start = sys.argv[1], time.time()
tries = pathlib.Path(f"{name}.tries")
tries.write_text(tries.read_text() + "." if tries.exists() else ".")
pathlib.Path(f"{name}.pid").write_text(str(os.getpid()))
print("hello from", name)
if name == "mistaken" or (name == "flaky" and tries.read_text() == "."):
    sys.exit(2 if name == "mistaken" else 1)
time.sleep({"endless": 600, "flaky": 0}.get(name, 4))
json.dump([os.environ.get("CUDA_VISIBLE_DEVICES"), start, time.time()], open(f"{name}.json", "w"))
"""


class Prefect:
    def __init__(self, url, home, login):
        self.url, self.home = url, home
        self.headers = {"authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        self.variables = {"PREFECT_API_URL": url, "PREFECT_HOME": home, "BRANCHWISE_LEASES": home}
        self.variables["PREFECT_API_AUTH_STRING"] = login

    def get(self, path):
        return json.loads(get(urllib.request.Request(f"{self.url}/{path}", headers=self.headers)))

    def post(self, path, body):
        headers = self.headers | {"content-type": "application/json"}
        request = urllib.request.Request(f"{self.url}/{path}", json.dumps(body).encode(), headers)
        return json.loads(until(lambda: get(request) or "null"))  # 503 means: try again

    def deployment(self, name):
        return until(lambda: self.get(f"deployments/name/{name}"))["id"]

    def start(self, name, **parameters):
        path = f"deployments/{self.deployment(name)}/create_flow_run"
        return self.post(path, {"parameters": parameters})["id"]

    def runs(self, name):
        """Those that have begun, earliest first."""
        only = {"deployments": {"id": {"any_": [self.deployment(name)]}}, "sort": "START_TIME_ASC"}
        return [one for one in self.post("flow_runs/filter", only) if one["start_time"]]

    def end(self, run_id):
        def final():
            state = self.get(f"flow_runs/{run_id}")["state"]
            return state["type"] in ("COMPLETED", "FAILED", "CRASHED", "CANCELLED") and state

        return until(final, 2400, POLL_SECONDS)

    def completes(self, run_id):
        assert self.end(run_id)["type"] == "COMPLETED", "\n".join(self.logs(run_id))

    def of(self, kind, run_id):
        return self.post(f"{kind}/filter", {"flow_runs": {"id": {"any_": [run_id]}}})

    def states(self, run_id):
        return {task["name"]: task["state_name"] for task in self.of("task_runs", run_id)}

    def logs(self, run_id):
        only = {"logs": {"flow_run_id": {"any_": [run_id]}}, "sort": "TIMESTAMP_DESC"}
        return [log["message"] for log in reversed(self.post("logs/filter", only))]

    def flows(self, workspace, *options, **variables):
        command, log = ["branchwise", "flows", *options], workspace.with_suffix(".log")
        return running(*command, cwd=workspace, log=log, **self.variables | variables)


@pytest.fixture(scope="module")
def prefect(tmp_path_factory):
    """The server is the one that `branchwise flows` starts."""
    init(home := tmp_path_factory.mktemp("prefect") / "host", "smoke")
    port = free_port()
    with running("branchwise", "flows", "--port", port, cwd=home, log=home.with_suffix(".log")):
        login = until((home / ".prefect/login").read_text)
        server = Prefect(f"http://127.0.0.1:{port}/api", home.parent, login)
        server.deployment("pipeline/host")
        yield server


def test_the_server_that_it_starts_needs_a_login(prefect):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        get(f"{prefect.url}/deployments/name/pipeline/host")
    assert (prefect.home / "host/.prefect/login").stat().st_mode & 0o077 == 0


def with_stand_ins(folder, names, gpus):
    init(folder, "smoke")
    change_params(folder, {"flows": {"devices": [0, 1], "retry_seconds": 0}})
    (folder / "stand_in.py").write_text(STAND_IN)
    stages = {
        name: {"cmd": f"python stand_in.py {name}", "deps": ["stand_in.py"], "params": ["seed"]}
        | {"outs": [f"{name}.json"], "meta": {"gpus": gpus}}
        for name in names
    }
    YAML().dump({"stages": stages}, folder / "dvc.yaml")
    return folder


def test_four_gpu_stages_share_two_devices_and_a_second_run_waits_and_skips(prefect, tmp_path):
    workspace = with_stand_ins(tmp_path / "devices", "abcd", gpus=1)
    with prefect.flows(workspace):
        runs = [prefect.start("pipeline/devices") for _ in range(2)]
        for one in runs:
            prefect.completes(one)
    spans = [json.loads((workspace / f"{name}.json").read_text()) for name in "abcd"]
    overlaps = [
        (a[0], b[0]) for a, b in itertools.combinations(spans, 2) if a[1] < b[2] and b[1] < a[2]
    ]
    assert {span[0] for span in spans} == {"0", "1"}
    assert overlaps and all(one != other for one, other in overlaps)
    expected = [["Completed"] * 4, ["Skipped"] * 4]
    until(lambda: sorted([*prefect.states(one).values()] for one in runs) == expected)
    assert any("hello from a" in prefect.logs(one) for one in runs)


def test_faults_are_retried_mistakes_are_not_and_cancelling_ends_processes(prefect, tmp_path):
    workspace = with_stand_ins(tmp_path / "faults", ["flaky", "mistaken", "endless"], gpus=0)
    with prefect.flows(workspace):
        failing = prefect.start(
            "pipeline/faults", targets=["flaky", "mistaken"], overrides={"seed": 7}
        )
        assert "mistaken failed" in prefect.end(failing)["message"]
        assert [(workspace / f"{n}.tries").read_text() for n in ("flaky", "mistaken")] == [
            "..",
            ".",
        ]
        assert "seed: 7" in (workspace / "dvc.lock").read_text()

        endless = prefect.start("pipeline/faults", targets=["endless"])
        stage = psutil.Process(int(until((workspace / "endless.pid").read_text)))
        prefect.post(f"flow_runs/{endless}/set_state", {"state": {"type": "CANCELLING"}})
        assert prefect.end(endless)["type"] == "CANCELLED"
        until(lambda: not stage.is_running() or stage.status() == psutil.STATUS_ZOMBIE)


def test_an_event_starts_the_gate_on_a_new_checkpoint(prefect, taught, tmp_path):
    workspace = with_models(tmp_path / "gated", *taught)
    shutil.copytree(taught[0], workspace / "checkpoints/new")
    with prefect.flows(workspace):
        until(lambda: "Deployed" in workspace.with_suffix(".log").read_text())
        event = ["branchwise.checkpoint.ready", "--resource-id", "branchwise.gated"]
        event += ["--payload", '{"checkpoint": "checkpoints/new"}']
        run("prefect", "events", "emit", *event, **prefect.variables)
        (gate,) = until(lambda: prefect.runs("evaluate/gated"), pause=POLL_SECONDS)
        prefect.completes(gate["id"])
    assert "**Passed** on 24" in prefect.of("artifacts", gate["id"])[0]["data"]


def without_times(workspace):
    # Of two runs that make the same draw, whichever comes second replays it, in other batches.
    stored = (workspace / "reports/metrics.json").read_text()
    metrics = json.loads(stored, parse_float=lambda number: round(float(number), 4))
    work = dict.fromkeys(["seconds", "policy_forward", "verifier_forward", "replayed_tokens"])
    return {name: figures | work for name, figures in metrics.items()}


def test_a_scheduled_run_of_smoke_gives_what_dvc_repro_does(prefect, smoke, tmp_path):
    init(workspace := tmp_path / "smoke", "smoke")
    change_params(workspace, {"flows": {"schedules": {"pipeline": "* * * * *"}}})
    with prefect.flows(workspace):
        first = until(lambda: prefect.runs("pipeline/smoke"), 200, POLL_SECONDS)[0]
        prefect.post(f"deployments/{prefect.deployment('pipeline/smoke')}/pause_deployment", {})
        prefect.completes(first["id"])
    assert first["auto_scheduled"]
    assert not stale(workspace)
    assert without_times(workspace) == without_times(smoke)
    assert {one["key"] for one in prefect.of("artifacts", first["id"])} == {"results", "versions"}
    if picture := os.environ.get("FLOW_SCREENSHOT"):
        screenshot(f"{prefect.url.removesuffix('/api')}/runs/flow-run/{first['id']}", picture)


def screenshot(url, path):
    """For the README."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 800})
        page.route("**", lambda r: r.continue_() if "//127.0.0.1" in r.request.url else r.abort())
        page.goto(url)
        page.wait_for_timeout(15_000)
        page.screenshot(path=path, clip={"x": 0, "y": 68, "width": 1280, "height": 570})


def test_iteration_adds_rounds_until_validation_stops_improving(prefect, smoke, tmp_path):
    workspace = shutil.copytree(smoke, tmp_path / "rounds", symlinks=True)
    with prefect.flows(workspace):
        # Any result counts as a gain here, so the limit ends it; at the default, a tie does.
        overrides = {"rounds": {"r1": {"after": "."}}, "baselines": {}}
        prefect.completes(prefect.start("iterate/rounds", overrides=overrides))
        assert "r2" not in YAML().load(workspace / "params.yaml")["rounds"]
        second = prefect.start("iterate/rounds", min_gain=-1, max_rounds=2)
        prefect.completes(second)
    assert YAML().load(workspace / "params.yaml")["rounds"]["r2"] == {"after": "rounds/r1"}
    assert prefect.states(second)["reverify@r1"] == "Skipped"


@contextmanager
def s3(folder):
    """Yields its URL, and the variables that a client needs."""
    names = ["master.port", "volume.port", "filer.port", "s3.port"]
    ports = {f"{name}{kind}": free_port() for name in names for kind in ("", ".grpc")}
    keys = {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}
    keys |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
    command = [program("weed"), "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-dir=."]
    command += [
        "-master.volumeSizeLimitMB=64",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    command += ["-s3.port.iceberg=0", "-master.telemetry=false"]
    folder.mkdir()
    with running(*command, cwd=folder, log=folder / "log", **keys):
        import s3fs

        url = f"http://127.0.0.1:{ports['s3.port']}"
        until(lambda: get(f"{url}/status") is not None)
        s3fs.S3FileSystem(key="key", secret="secret", endpoint_url=url).mkdir("store")
        yield url, keys


def seeded_server(drawn):
    """What it writes follows from the seed. `drawn` gets each draw's prompt and seed."""

    def answer(path, body):
        if path.endswith("/models"):
            return 200, b'{"data": [{"id": "only"}]}'
        if "seed" in (asked := json.loads(body)):
            drawn.append((str(asked["prompt"]), asked["seed"]))
            time.sleep(0.25 * (len(drawn) < 4 * 120))  # so that a shard can be interrupted
        text = f"The answer is {asked.get('seed', 0) % 24}"
        return 200, stream_of([{"text": text, "finish_reason": "stop"}])

    return serving(answer)


def test_two_workers_share_a_pipeline_and_one_is_killed_with_a_server(prefect, tmp_path):
    init(origin := tmp_path / "origin", "smoke")
    drawn, doomed = [], ExitStack()
    nothing = {k: {} for k in ("step_labels", "heads", "pairs", "embedders", "rounds", "baselines")}
    sampling = {"method": "sample", "n": 4, "batch": 1, "backend": "remote"}
    flows = {"name": "team", "distributed": True, "shards": 2, "lost_after": 20}
    changes = {"searches": {"beam": sampling}, "sft": {"epochs": 0}, "data.limit.test": 120}
    changes |= {"verifiers": {"value": {"steps": 4}}}
    with ExitStack() as stack:
        servers = stack, stack.enter_context(doomed)
        sampling["urls"] = [own.enter_context(seeded_server(drawn)) for own in servers]
        change_params(origin, nothing | changes | {"flows": flows})
        url, keys = stack.enter_context(s3(tmp_path / "s3"))
        run("dvc", "remote", "add", "--default", "store", "s3://store/dvc", cwd=origin)
        run("dvc", "remote", "modify", "store", "endpointurl", url, cwd=origin)
        # Each stage takes half a minute on a worker, so they get only those from the verifier on.
        run("dvc", "repro", "validate-labels", cwd=origin, **keys)
        commit(origin)
        stack.enter_context(prefect.flows(origin, **keys))
        prefect.deployment("stage/team-gpu")
        workers = {}
        for clone in (tmp_path / "one", tmp_path / "other"):
            run("git", "clone", origin, clone)
            workers[clone] = stack.enter_context(
                prefect.flows(clone, "--worker", "cpu,gpu", **keys)
            )

        whole = prefect.start("pipeline/team", targets=["search"])

        def searching():
            assert not prefect.of("flow_runs", whole)[0]["end_time"], "\n".join(prefect.logs(whole))
            shards = tmp_path.glob("*/.progress/search*/**/*.shard-*")
            return next(
                (
                    tmp_path / s.relative_to(tmp_path).parts[0]
                    for s in shards
                    if s.read_text().count("\n") > 20
                ),
                None,
            )

        victim = until(searching, 2400, POLL_SECONDS)
        family = psutil.Process(workers[victim].pid).children(recursive=True)
        for pid in (workers[victim].pid, *(process.pid for process in family)):
            os.kill(pid, signal.SIGKILL)
        doomed.close()
        prefect.completes(whole)

        # Only what the worker had not yet reported is drawn again, which is a few seconds' work.
        assert len(drawn) - len({*drawn}) <= 4 * 20 and len({*drawn}) >= 4 * 120
        logs = "\n".join(prefect.logs(whole))
        assert "is lost" in logs and "ran here again" not in logs
        questions = [
            row["question"] for row in read_jsonl(origin / "reports/runs/beam/results.jsonl")
        ]
        assert questions == [
            row["question"] for row in read_jsonl(origin / "data/problems/test.jsonl")
        ]
        assert len({*questions}) == 120
        assert not stale(origin, "search")

        results = origin / "reports/runs/beam/results.jsonl"
        shared = [row["candidates"] for row in read_jsonl(results)]
        shutil.rmtree(origin / ".progress")
        run("dvc", "repro", "--force", "--single-item", "search@beam", cwd=origin)
        assert [row["candidates"] for row in read_jsonl(results)] == shared
        assert len(drawn) >= 2 * 4 * 120


def test_a_week_of_serving_learning_and_promoting_fails_no_request(prefect, taught, tmp_path):
    """With the manual's own commands."""
    port = free_port()
    page = (ROOT / "docs/improving.md").read_text().replace("8000", str(port))
    bundle, solve, export, promote, serve, learn, event, back = re.findall(
        r"```sh\n(.*?)```", page, re.DOTALL
    )
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    sums, differences = QUESTIONS, [question.replace("plus", "minus") for question in QUESTIONS]
    workspace = tmp_path / "quiz"
    file = write_problems(tmp_path / "problems.csv", lambda _: 19, 100)
    run("branchwise", "init", workspace, "--model", taught[0], "--data", file, "--grader=number")
    quick = {"temperature": 0.3, "max_tokens": 12}
    changes = {"rungs": {"answers": {"after": "models/base", "learn": "answers"}}, "trials": {}}
    changes |= {
        "rollouts.sampling": quick,
        "search": quick,
        "pools": {},
        "tracking.mode": "offline",
    }
    changes |= {"adapting.training": {"learning_rate": 1e-2, "epochs": 12, "precision": "float32"}}
    changes |= {"searches": {"best": {"method": "greedy", "verifier": "probe", "calibrate": True}}}
    change_params(workspace, changes | {"data.validation_size": 0.25, "rollouts.samples": 1})

    def shell(commands, status=0):
        return run(
            "bash", "-ec", commands, cwd=workspace, status=status, **prefect.variables
        ).stdout

    shell("dvc repro")
    shell(bundle)
    assert "nswer" in shell(solve) and "Wrote" in shell(export)
    assert "It solves 100.0%" in (workspace / "../quiz-bundle/README.md").read_text()
    assert "is the first" in shell(promote)
    client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="-", max_retries=0)
    seen, ending = [], threading.Event()

    def ask(question):
        return client.completions.create(model="branchwise", prompt=question)

    def steady_load():
        while not ending.wait(0.1):
            seen.append(ask(sums[0]).search["bundle"])

    log = tmp_path / "serve.log"
    with running("bash", "-c", serve, cwd=workspace, log=log), ThreadPoolExecutor(2) as threads:
        until(lambda: get(f"http://127.0.0.1:{port}/health"))
        loads = [threads.submit(steady_load) for _ in range(2)]
        try:
            first = ask(differences[0]).search["bundle"]
            run("python", "-c", example)
            learning, *rest = learn.splitlines()
            assert "Added 1" in shell(learning) and rest == ["dvc repro", promote.strip()]
            for reply in map(ask, differences[:30]):
                assert reply.search["answer"] == "19"
                client.post("/feedback", body={"id": reply.id, "answer": 7}, cast_to=object)
            tests = read_jsonl(workspace / "data/problems/test.jsonl")
            with (workspace / "data/raw/problems.csv").open("a") as problems:
                problems.writelines(f"{question},7\n" for question in differences[30:])
            with prefect.flows(workspace):
                until(lambda: "Deployed" in workspace.with_suffix(".log").read_text())
                shell(event)
                (retraining,) = until(lambda: prefect.runs("retrain/quiz"), pause=POLL_SECONDS)
                assert prefect.end(retraining["id"])["name"] == "Promoted", prefect.logs(
                    retraining["id"]
                )
            assert read_jsonl(workspace / "data/problems/test.jsonl")[: len(tests)] == tests
            files = workspace.glob("data/problems/*.jsonl")
            assert sum(row["source"] == "use" for file in files for row in read_jsonl(file)) == 31
            until(lambda: seen[-1] != first)
            second = seen[-1]
            assert ask(differences[50]).search["answer"] == "7"

            assert "regression" in shell("branchwise promote ../quiz-bundle", status=1)
            shell(back)
            until(lambda: seen[-1] == first)
            next((workspace / "bundles" / second).rglob("*.safetensors")).write_text("")
            Shelf(workspace / "bundles").promote(second)
            until(lambda: "is damaged" in log.read_text())
            assert ask(sums[0]).search["bundle"] == first
        finally:
            ending.set()
        for load in loads:
            load.result()
    assert {*seen} == {first, second} and log.read_text().count("error:") == 1
    lineage = json.loads((workspace / "bundles" / second / "bundle.json").read_text())["lineage"]
    assert lineage["data"]["data/problems/train.jsonl"] == fingerprint(
        workspace / "data/problems/train.jsonl"
    )
    sent = [file.read_bytes() for file in workspace.glob("wandb/*/*.wandb")]
    assert any(second.encode() in one and lineage["run"].encode() in one for one in sent)
