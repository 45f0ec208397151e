"""Input that is huge or makes no sense, and processes that are killed."""

import json
import signal
import sys
import threading
import tracemalloc

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import program, rows, run, running, until
from servers import serving
from tiny import tokenizer

from branchwise import InputError, Solver
from branchwise.data.checks import label_suite, validate
from branchwise.solver.results import Result
from branchwise.tasks import records as tables
from branchwise.training.base import _untrained
from branchwise.workspace.create import init
from branchwise.workspace.dvc_internals import read_stages


def read(path):
    return [record.cells for record in tables.read_table(path, ["question"])]


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROW_CHARS", 100)
    monkeypatch.setattr(tables, "MAX_ROW_BYTES", 1200)


def refusal_and_peak(path):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="longer than") as refusal:
            read(path)
        return str(refusal.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("before", "place"), [(0, "one of rows 1 to 1"), (2000, "row 2001")])
def test_a_huge_cell_of_parquet_is_refused_unbuilt(small_limit, tmp_path, before, place):
    table = pa.table({"question": ["q"] * before + ["a" * 2_000_000]})
    pq.write_table(table, path := tmp_path / "huge.parquet")
    message, peak = refusal_and_peak(path)
    assert place in message and peak < 1_500_000


@pytest.mark.parametrize("form", ['[{"question": "q"}, %s]', '{"data": [%s]}', "%s"])
def test_a_huge_cell_of_json_is_refused_unread(small_limit, tmp_path, form):
    (path := tmp_path / "huge.json").write_text(form % json.dumps({"question": "a" * 2_000_000}))
    assert refusal_and_peak(path)[1] < 200_000


@pytest.mark.parametrize("indent", [None, 2])
def test_a_long_json_file_is_read_in_parts_as_it_is_whole(small_limit, tmp_path, indent):
    expected = [{"question": f'Größe "{n}"]', "data": [n, 1.5]} for n in range(300)]
    path = tmp_path / "long.json"
    for content in (expected, {"about": {"data": [1]}, "data": expected, "more": 1}):
        path.write_text(text := json.dumps(content, indent=indent))
        assert read(path) == expected
        for broken in (text[:-1], text[:5000], text + "[]", text.replace('"Gr', "Gr", 1)):
            path.write_text(broken)
            with pytest.raises(InputError, match=r"long\.json"):
                read(path)
    path.write_text(f"// a comment\n{text}")
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        read(path)
    path.write_text("\n".join(map(json.dumps, expected)))
    assert read(path) == expected


def test_a_run_says_why_rows_have_no_answer_and_what_its_method_ignores(cli, models, tmp_path):
    (problems := tmp_path / "p.csv").write_text("question,answer\nOne?,1\nTwo?,2\n")
    options = [f"--set={one}" for one in ("budget=1", "n=3", "simulations=2", f"batch={10**20}")]
    printed = cli("solve", "--policy", models()[0], "--input", problems, *options)
    assert len(rows(printed.out)) == 2
    assert "method=greedy ignores n, simulations" in printed.err
    assert "2 of 2 have no answer: the budget ran out" in printed.err


def test_a_models_escapes_do_not_reach_the_terminal(cli, models, monkeypatch):
    written = Result("1", "q", "\x1b]0;title\x07", "\x1b[2J", None, None, "ok")
    monkeypatch.setattr("branchwise.Solver.solve", lambda *_, **__: written)
    printed = cli("solve", "q", "--policy", models()[0]).out
    assert "x1b]0;title" in printed and "\x1b" not in printed


def test_labels_that_are_all_alike_stop_training_where_that_is_asked(capsys):
    labels = [{"question": "q", "split": "train", "label": 0}] * 3
    validate([label_suite(labels, set())])
    assert "warning: the rollouts are all right or all wrong" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"check the grader.*checks\.alike_labels: warn"):
        validate([label_suite(labels, set(), must_differ=True)])


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_embd": 10, "n_head": 3, "n_layer": 1},
        {"model_type": "llama", "hidden_size": 10, "num_attention_heads": 3},
        {"model_type": "llama", "hidden_size": 12, "num_attention_heads": 3}
        | {"num_key_value_heads": 2, "num_hidden_layers": 1, "intermediate_size": 4},
    ],
)
def test_a_model_whose_shapes_do_not_fit_is_named(config):
    with pytest.raises(InputError, match=r"base\.config: "):
        _untrained(config, tokenizer())


def test_a_limit_on_file_size_names_the_journal(tmp_path):
    script = (
        "import pathlib, resource; from branchwise.journal import Journal\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))\n"
        "try: Journal(pathlib.Path('out.partial'), 'job').add(0, {'text': 'a' * 300})\n"
        "except OSError as error: print(error)"
    )
    assert "File too large: 'out.partial'" in run(sys.executable, "-c", script, cwd=tmp_path).stdout


GRADING = (
    "from branchwise.tasks.grading import symbolic; symbolic.SECONDS_TO_COMPARE = 600\n"
    "symbolic.symbolically_equal('1', '2'); print('busy', flush=True)\n"
    "symbolic.symbolically_equal('2', '9^{9^{9^{9}}}')"
)
SHARDING = (
    "import os, time; from branchwise.runtime.shards import split\n"
    "os.sched_getaffinity = lambda _: {0, 1}\n"
    "split(2); print('busy', flush=True); time.sleep(600)"
)


@pytest.mark.parametrize("script", [GRADING, SHARDING], ids=["grading", "sharding"])
def test_workers_end_when_their_parent_is_killed(script, tmp_path):
    with running(sys.executable, "-c", script, log=(log := tmp_path / "log")) as parent:
        until(lambda: "busy" in log.read_text())
        workers = psutil.Process(parent.pid).children()
        if script == GRADING:
            until(lambda: workers[0].status() == psutil.STATUS_RUNNING)
        parent.kill()
        assert workers
        until(lambda: not any(w.is_running() and w.status() != "zombie" for w in workers), 60)


def test_ctrl_c_waits_for_no_request_and_sends_no_more(tmp_path):
    asked, over = [], threading.Event()

    def answer(path, body):
        if path.endswith("/models"):
            return 200, b'{"data": [{"id": "m"}]}'
        asked.append(body)
        over.wait()
        return 500, b"{}"

    with serving(answer) as url:
        chat = ["--policy", "m", "--set", "backend=chat", "--set", f"urls={url}"]
        try:
            with running(
                "branchwise", "solve", "Q?", *chat, "--set", "timeout=999", cwd=tmp_path
            ) as solve:
                until(lambda: asked)
                solve.send_signal(signal.SIGINT)
                assert solve.wait(20) and len(asked) == 1
        finally:
            over.set()


def test_ctrl_c_waits_for_no_program(tmp_path):
    program("bwrap")
    reply = "import time\ntime.sleep(999)"
    code = "from branchwise.tasks.sandbox.running import *\n"
    code += (
        "limits = ProgramLimits(seconds=999)\ncheck_sandbox(limits)\nprint('ready', flush=True)\n"
    )
    code += f"run_programs([Program({reply!r})], limits)"
    with running("python", "-c", code, log=tmp_path / "log") as grader:
        until((tmp_path / "log").read_text)
        started = until(lambda: psutil.Process(grader.pid).children(recursive=True)[1:])
        grader.send_signal(signal.SIGINT)
        assert grader.wait(20)
        until(lambda: not any(one.is_running() and one.status() != "zombie" for one in started))


@pytest.mark.parametrize("garbage", [b'data: {"choi\n\n', b"data: \xff\n\n", b"data: null\n\n"])
def test_garbage_from_a_server_is_asked_for_again(garbage):
    event = {"choices": [{"delta": {"content": "The answer is 7."}, "finish_reason": "stop"}]}
    replies = [f"data: {json.dumps(event)}\n\n".encode(), garbage]

    def answer(path, body):
        return 200, b'{"data": [{"id": "m"}]}' if path.endswith("/models") else replies.pop()

    with serving(answer) as url:
        assert Solver("m", backend="chat", urls=url).solve("Q?").answer == "7"


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_stage_outlives_dvc(tmp_path, how):
    init(tmp_path, "smoke")
    wait = "import os, time\ndef wait(run):\n    open('pid', 'w').write(str(os.getpid()))\n"
    (tmp_path / "own.py").write_text(wait + "    time.sleep(999)\n")
    (tmp_path / "dvc.yaml").write_text("stages: {own: {cmd: 'branchwise stage own:wait'}}")
    with running("dvc", "repro", cwd=tmp_path) as dvc:
        stage = psutil.Process(int(until((tmp_path / "pid").read_text)))
        dvc.send_signal(how)
        until(lambda: not stage.is_running() or stage.status() == "zombie", 60)


def test_outputs_stay_out_of_git_before_any_stage_has_run(tmp_path):
    init(tmp_path, "smoke")
    outs = {out for stage in read_stages(tmp_path).values() for out in stage.outs}
    ignored = run("git", "check-ignore", "data/mine.csv", *outs, cwd=tmp_path).stdout.split()
    assert outs - {*ignored} == {"inputs", "reports/metrics.json", "reports/results.md"}
    assert "data/mine.csv" not in ignored
