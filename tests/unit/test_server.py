"""The real server and client, over loopback."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.searches import ListScheduler, open_session, report
from tfx_flock import jsonable
from tfx_flock.processes.resources import Ports
from tfx_flock.search import messages
from tfx_flock.search.client import Client, Refused, Unreachable
from tfx_flock.search.server import serve
from tfx_flock.search.service import Service

ASK = messages.Ask("a/1", 0)


class GatedScheduler(ListScheduler):
    def __init__(self):
        super().__init__(2)
        self.is_thinking, self.gate = threading.Event(), threading.Event()

    def suggest(self):
        if self.proposed:
            self.is_thinking.set()
            assert self.gate.wait(60)
        return super().suggest()


class Served:
    def __init__(self, folder, address):
        self.scheduler, self.address, self.published = GatedScheduler(), address, []
        self.session = open_session(folder, self.scheduler)
        self.client = Client(address, "secret", 30)
        self.service = Service(self.session, lambda _: self.published.append(True))
        self.running = ThreadPoolExecutor(1).submit(serve, self.service, address, "secret")

    def finish_the_search(self):
        self.scheduler.gate.set()
        while (reply := self.client.call(ASK)).answer == "trial":
            assert not self.published
            self.client.call(report("a/1", reply.trial, reply.attempt))
        assert (reply.answer, self.published) == ("stop", [True])
        self.client.call(messages.Leave("a/1"))
        self.running.result(30)
        assert len(self.session.coordinator.ledger.ranked()) == 2


@pytest.fixture
def address():
    ports = Ports()
    yield f"127.0.0.1:{ports.take()}"
    ports.close()


def test_bad_calls_are_refused_and_the_coordinator_stays_up(tmp_path, address):
    served = Served(tmp_path, address)
    served.client.call(ASK)
    result = jsonable.dump(report("a/1", "0", 1))
    token = ((messages.TOKEN_HEADER, "secret"),)
    calls = [
        (json.dumps(result), (), "UNAUTHENTICATED"),
        (json.dumps(result), ((messages.TOKEN_HEADER, "wrong"),), "UNAUTHENTICATED"),
        (" " * (messages.MAX_REQUEST_BYTES + 1), token, "RESOURCE_EXHAUSTED"),
        *((text, token, "INVALID_ARGUMENT") for text in ("", "\xff{", "[]", "{}", "[" * 100_000)),
        *(
            (json.dumps({**result, **change}), token, "INVALID_ARGUMENT")
            for change in (
                {"attempt": "1"},
                {"outcome": "best"},
                {"outcome": "lost"},
                {"reports": [{"step": 0, "metrics": {"loss": "low"}}]},
                {"values": [1]},
                {"checkpoint": "../journal/x.zip"},
                {"declarations": [{"class_name": "Int"}]},
            )
        ),
    ]
    with grpc.insecure_channel(address) as channel:
        for text, metadata, code in calls:
            with pytest.raises(grpc.RpcError) as refusal:
                channel.unary_unary(f"/{messages.SERVICE}/finish")(
                    text.encode("latin-1"), metadata=metadata, timeout=30
                )
            assert refusal.value.code().name == code
    with pytest.raises(Refused, match="token"):
        Client(address, "wrong", 30).call(ASK)
    assert served.session.coordinator.ledger.trials["0"].result is None
    served.finish_the_search()


def test_a_reply_that_cannot_be_sent_is_not_asked_for_again(tmp_path, address):
    served = Served(tmp_path, address)
    served.service.data = messages.Data({"rows": object()})
    with pytest.raises(Refused, match="reply is malformed"):
        served.client.call(messages.GetData())
    served.finish_the_search()


def test_a_slow_suggestion_delays_no_heartbeat_and_no_acknowledgement(tmp_path, address):
    served = Served(tmp_path, address)
    served.client.call(ASK)
    waiting = ThreadPoolExecutor(1).submit(served.client.call, messages.Ask("b/1", 0))
    assert served.scheduler.is_thinking.wait(30)

    assert served.client.call(messages.Heartbeat(["a/1"], {})) == messages.HeartbeatReply(revoked=[], interval=1.0)
    assert served.client.call(report("a/1", "0", 1)).accepted
    assert any(b'"finished"' in file.read_bytes() for file in tmp_path.glob("journal/*.json"))
    assert not waiting.done()
    served.scheduler.gate.set()
    assert waiting.result(30).trial == "1"
    served.client.call(messages.Leave("b/1"))
    served.finish_the_search()


def test_a_worker_gives_up_on_a_coordinator_that_never_comes(address):
    with pytest.raises(Unreachable, match=r"did not answer for 0\.3 s"):
        Client(address, "secret", 0.3).call(ASK)


def test_a_worker_leaves_a_connection_that_has_gone_silent(tmp_path, address):
    def pipe(source, target, is_cut):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if not is_cut.is_set():
                    target.sendall(data)

    def relay():
        with contextlib.suppress(OSError):
            while near := network.accept()[0]:
                far = socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
                cuts.append(threading.Event())
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pipe, args=(*ends, cuts[-1]), daemon=True).start()

    served, cuts, beat = Served(tmp_path, address), [], messages.Heartbeat([], {})
    served.client.call(beat)
    with socket.create_server(("127.0.0.1", 0)) as network:
        threading.Thread(target=relay, daemon=True).start()
        client = Client(f"127.0.0.1:{network.getsockname()[1]}", "secret", 30, lease=4)
        client.call(beat)
        cuts[0].set()
        assert client.call(beat, patience=15).revoked == []
    served.finish_the_search()
