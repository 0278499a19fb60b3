"""Many light clients on one real coordinator. Each speaks the workers' protocol, and sends its own heartbeats."""

import asyncio
import json
import random
import time

import grpc

from benchmarks import contestants, workloads
from tfx_flock import Search, schedulers
from tfx_flock.processes.resources import Ports
from tfx_flock.search import messages
from tfx_flock.search.coordinator import Rules
from tfx_flock.search.server import serve
from tfx_flock.search.service import Service
from tfx_flock.search.session import RunInfo, Session
from tfx_flock.storage.location import Location
from tfx_flock.storage.run import State

TOKEN = "benchmark"


def run(clients, trials, seconds):
    step, ports = contestants.fresh(), Ports()
    config = {"notes": str(step.notes), "oracle": "random", "trials": trials, "clients": clients, "seconds": seconds}
    address = f"127.0.0.1:{ports.take()}"
    contestants.run_all(_side, [(role, config, address) for role in ("coordinator", "clients")])
    ports.close()
    return step


def _side(role, config, address):
    if role == "clients":
        asyncio.run(_clients(config, address))
        return
    scheduler = schedulers.build(workloads.sleeping_tuner(config, config["notes"]).oracle, Search())
    state, run_info = State(Location.of(config["notes"])), RunInfo("r", config["clients"], {})
    serve(Service(Session(state, scheduler, Rules(Search()), run_info), lambda _: None), address, TOKEN)


async def _clients(config, address):
    for spans in await asyncio.gather(*(_client(f"c{n}/1", config, address) for n in range(config["clients"]))):
        workloads.dump(config, "worker", spans=spans)


async def _client(worker, config, address):
    spans = []
    async with grpc.aio.insecure_channel(address, options=[("grpc.use_local_subchannel_pool", 1)]) as channel:

        async def call(method, **request):
            send = channel.unary_unary(f"/{messages.SERVICE}/{method}")
            metadata = ((messages.TOKEN_HEADER, TOKEN),)
            return json.loads(
                await send(json.dumps(request).encode(), metadata=metadata, wait_for_ready=True, timeout=120)
            )

        async def beat():
            interval = random.Random(worker).uniform(0, config["seconds"])  # Machines do not start in step.
            while True:
                await asyncio.sleep(interval)
                interval = (await call("heartbeat", alive=[worker], dead={}))["interval"]

        beating = asyncio.create_task(beat())
        reply = {"answer": "wait"}
        while reply["answer"] != "stop":
            if reply["answer"] == "wait":
                reply = await call("ask", worker=worker, known_space=3)
                continue
            began = time.time()
            await asyncio.sleep(config["seconds"])
            spans.append((began, time.time()))
            reports = [{"step": 0, "metrics": {"loss": workloads.objective(**reply["values"])}}]
            lease = {"worker": worker, "trial": reply["trial"], "attempt": reply["attempt"]}
            await call("finish", **lease, outcome="completed", reports=reports)
            reply = {"answer": "wait"}
        beating.cancel()
        await call("leave", worker=worker)
    return spans
