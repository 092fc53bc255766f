"""The gateway's CPU, latency, memory and start-up, beside a bare proxy and, if named, LiteLLM and Headroom."""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack

import aiohttp
import uvloop

from bench.load import processes
from bench.load.traffic import Client, Conversation

ROUNDS = 4  # the servers take turns, so that a slow spell of the machine falls on all alike
LOADS = {"20 KB": (60, 7), "800 KB": (6, 21), "4 MB": (2, 21)}  # conversations a round, and requests in each


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))] * 1000


async def one_at_a_time(session, servers, size, events=25, load=None):
    """For each server: CPU per request in ms, the latencies, and keepwarm's actions."""
    conversations, requests = load or LOADS[size]
    results = {name: [0, [], Client(session, server.url)] for name, server in servers.items()}
    for _ in range(ROUNDS):
        for name, server in servers.items():
            grown = [await Client(session, server.url).grown(size) for _ in range(conversations)]
            before = server.cpu_seconds()
            results[name][1] += [await results[name][2].send(c, events) for c in grown for _ in range(requests)]
            results[name][0] += server.cpu_seconds() - before
    return {name: (cpu / len(times) * 1000, times, client.actions) for name, (cpu, times, client) in results.items()}


async def per_request(session, servers):
    print("One at a time. Added latency is p50 / p99 over the mock upstream's own p50.")
    for size in LOADS:
        results = await one_at_a_time(session, servers, size)
        direct = percentile(results.pop("direct")[1], 0.5)
        for name, (cpu, times, actions) in results.items():
            added = f"{percentile(times, 0.5) - direct:5.2f} / {percentile(times, 0.99) - direct:5.2f} ms"
            ratio = f"{cpu / results['bare proxy'][0]:.2f}x {dict(actions)}" if name == "keepwarm" else ""
            print(f"  {size:7}{name:11} CPU {cpu:6.2f} ms   added {added}   {ratio}")


async def long_reply(session, servers):
    results = await one_at_a_time(session, servers, "20 KB", events=20_000, load=(4, 3))
    bare, ours = results["bare proxy"][0], results["keepwarm"][0]
    print(f"A reply of 20,000 events: relayed unread {bare:.1f} ms of CPU, keepwarm {ours:.1f} ms ({ours / bare:.2f}x)")


async def many_at_once(session, name, server, path="", seconds=10):
    client = Client(session, server.url + path)
    conversations = [await client.grown("800 KB") for _ in range(32)]
    began, before, peak, done = time.perf_counter(), server.cpu_seconds(), 0, 0

    async def agent(conversation):
        nonlocal done
        for _ in range(30):
            if time.perf_counter() - began < seconds:
                await client.send(conversation)
                done += 1

    running = asyncio.gather(*map(agent, conversations))
    while not running.done():
        peak = max(peak, server.megabytes())
        await asyncio.wait([running], timeout=0.2)
    await running
    rate, cpu = done / (time.perf_counter() - began), (server.cpu_seconds() - before) / done * 1000
    print(f"  {name:11}{rate:7.1f} requests a second   CPU {cpu:6.1f} ms each   peak {peak:5.0f} MB")


async def one_huge_request(session, name, server):
    client = Client(session, server.url)
    small, huge = await client.grown("20 KB"), Conversation(60, 20_000, 4500)
    await client.send(huge)
    for _ in range(20):
        huge.advance()
    huge.result *= 405
    for _ in range(20):
        huge.advance()
    body, times = huge.body(), []
    sending = asyncio.ensure_future(client.send(huge, body=body))
    while not sending.done():
        times.append(await client.send(small))
    waits = f"p99 {percentile(times, 0.99):.0f} ms, slowest {max(times) * 1000:.0f} ms"
    print(f"  {name:11}{len(body) / 2**20:.0f} MB: small ones' {waits}")


def start_up(upstream):
    def took(*arguments):
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return (time.perf_counter() - began) * 1000

    def ready(start):
        with start(upstream) as server:
            return server.ready_seconds * 1000

    measures = {
        "python alone": lambda: took("-c", "pass"),
        "import keepwarm": lambda: took("-c", "import keepwarm"),
        "keepwarm --help": lambda: took("-m", "keepwarm", "--help"),
        "bare proxy ready": lambda: ready(processes.bare_proxy),
        "serve ready": lambda: ready(processes.gateway),
    }
    medians = (f"{name} {statistics.median(measure() for _ in range(7)):.0f} ms" for name, measure in measures.items())
    print("Start-up:", ", ".join(medians))


async def measure(litellm, headroom, only):
    with ExitStack() as stack:
        upstream = stack.enter_context(processes.mock_upstream())
        starts = {"bare proxy": processes.bare_proxy, "keepwarm": processes.gateway}
        proxies = {name: stack.enter_context(start(upstream)) for name, start in starts.items()}
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        async with aiohttp.ClientSession(connector=connector) as session:
            if only in (None, "cpu"):
                await per_request(session, {"direct": upstream, **proxies})
            if only in (None, "stream"):
                await long_reply(session, proxies)
            if only in (None, "stall"):
                print("One huge request among small ones:")
                for name, server in proxies.items():
                    await one_huge_request(session, name, server)
            if only in (None, "peers"):
                print("800 KB, 32 at once, each in a fresh process:")
                starts["LiteLLM"] = litellm and (lambda upstream: processes.litellm(litellm, upstream))
                starts["Headroom"] = headroom and (lambda upstream: processes.headroom(headroom, upstream))
                for name, start in starts.items():
                    if start:
                        with start(upstream) as server:
                            await many_at_once(session, name, server, "/anthropic" if name == "LiteLLM" else "")
        if only in (None, "start"):
            start_up(upstream)


def main(litellm=None, headroom=None, only=None):
    warnings.simplefilter("ignore", ResourceWarning)
    uvloop.run(measure(litellm, headroom, only))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--litellm", metavar="PROGRAM")
    parser.add_argument("--headroom", metavar="PROGRAM")
    parser.add_argument("--only", choices=["cpu", "stream", "stall", "peers", "start"])
    main(**vars(parser.parse_args()))
