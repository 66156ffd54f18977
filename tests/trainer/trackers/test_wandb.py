"""W&B's real client online, against a stand-in for its server."""

import contextlib
import gzip
import http.server
import json
import sys
import threading

import pytest

from tests.support.events import wait_for
from tests.support.subclasses import Shrinking
from tests.trainer.trackers.reading import wandb_records
from traxel import trainer

pytestmark = pytest.mark.slow


class Service(http.server.BaseHTTPRequestHandler):
    """Answers what it takes to make, resume and stream one run."""

    def do_POST(self):
        held, body = self.server.held, self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body)
        files = request.get("files") or {}
        held["rows"] += map(json.loads, files.get("wandb-history.jsonl", {}).get("content", []))
        held["summary"] = files.get("wandb-summary.json", {}).get("content", [held["summary"]])[-1]
        claimed = json.loads(json.loads(held["summary"]).get("_traxel_last_steps", "{}")).get("eval/size", 0)
        held["was_ahead"] |= claimed > max((row["step"] for row in held["rows"]), default=0)
        data, query = {}, request.get("query", "")
        if held["status"] != 200:
            data = None
        elif "upsertBucket" in query:
            name = request["variables"]["name"]
            held["ids"] |= {name} if name else set()
            project = {"id": "1", "name": "p", "entity": {"id": "1", "name": "me"}}
            data = {"upsertBucket": {"bucket": {"id": "1", "name": name, "project": project}}}
        elif "createRunFiles" in query:
            data = {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        elif "RunResumeStatus" in query:
            bucket = {
                "id": "1",
                "config": "{}",
                "wandbConfig": '{"t": {}}',
                "summaryMetrics": held["summary"],
                "historyLineCount": len(held["rows"]),
                "historyTail": json.dumps(list(map(json.dumps, held["rows"][-1:]))),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "eventsTail": "[]",
            }
            data = {"model": {"id": "1", "name": "p", "bucket": bucket if held["ids"] else None}}
        self.send_response(held["status"])
        self.end_headers()
        self.wfile.write(json.dumps({"data": data}).encode())

    def log_message(self, *message):
        pass


@contextlib.contextmanager
def wandb_server(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        server.held = {"ids": set(), "rows": [], "summary": "{}", "was_ahead": False, "status": 200}
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server.held
        finally:
            server.shutdown()


def train(folder, steps):
    with Shrinking(folder, trackers=[trainer.WandB(project="p")]) as run:
        run.run_until(steps)


def test_points_that_were_lost_on_their_way_to_the_server_are_sent_again_and_no_others(tmp_path, monkeypatch, messages):
    with wandb_server(monkeypatch) as held:
        train(tmp_path / "run", 2)
        uploaded = {"rows": list(held["rows"]), "summary": held["summary"]}
        train(tmp_path / "run", 4)
        held |= uploaded
        train(tmp_path / "run", 6)
    assert [(row["step"], row["eval/size"]) for row in held["rows"] if "eval/size" in row] == [(2, 16), (4, 4), (6, 1)]
    assert (len(held["ids"]), held["was_ahead"], "WandB" in messages.text) == (1, False, False)


def test_a_server_that_refuses_at_first_is_tried_again(tmp_path, monkeypatch, messages):
    with wandb_server(monkeypatch) as held, Shrinking(tmp_path / "run", trackers=[trainer.WandB("p")]) as run:
        held["status"] = 403
        run.run(2)
        wait_for(lambda: "has failed" in messages.text)
        held["status"] = 200
        run.run(2)
    assert [(row["step"], row["eval/size"]) for row in held["rows"] if "eval/size" in row] == [(2, 16), (4, 4)]


def test_it_records_nothing_of_the_machine_or_the_command_line(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["traxel", "--config=MyEnv.password='hunter2'"])
    monkeypatch.setenv("WANDB_MODE", "offline")
    train(tmp_path / "run", 2)
    (path,) = tmp_path.glob("wandb/offline-*/*.wandb")
    kinds = {record.WhichOneof("record_type") for record in wandb_records(path)}
    assert kinds & {"history", "stats", "environment", "output_raw"} == {"history"}
    assert b"hunter2" not in path.read_bytes()


def test_without_a_key_it_warns_and_asks_for_none(tmp_path, messages):
    train(tmp_path / "run", 2)
    assert "Run `wandb login`" in messages.text
