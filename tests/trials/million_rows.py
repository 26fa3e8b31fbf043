"""`slotwise batch` on a million rows, killed half-way and run again: `make test-million-rows`."""

import asyncio
import json
import os
import re
import subprocess
import sys

import psutil
import pytest

from tests.support.servers import is_running

ROWS = int(os.environ.get("SLOTWISE_BATCH_ROWS") or 1_000_000)
CONCURRENCY = 4


class Echo(asyncio.Protocol):
    """Answers each request with its own body, for as little CPU time as HTTP allows."""

    requests = 0

    def connection_made(self, transport):
        self.transport, self.data = transport, b""

    def data_received(self, data):
        self.data += data
        head, blank, body = self.data.partition(b"\r\n\r\n")
        if blank and len(body) == int(re.search(rb"Content-Length: (\d+)", head)[1]):
            self.data = b""
            Echo.requests += 1
            self.transport.write(
                b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
            )


async def watch(command, resident, until):
    """Run the job, and note its memory in MiB beside the number of requests so far."""
    job = psutil.Popen(command, stdin=subprocess.DEVNULL, env={**os.environ, "NO_PROXY": "*"})
    try:
        while is_running(job) and not until():
            resident.append((Echo.requests, job.memory_info().rss / 2**20))
            await asyncio.sleep(0.5)
    finally:
        job.kill()
    return job.wait()


@pytest.mark.timeout(7200)
async def test_memory_stays_flat_and_each_row_is_there_once(tmp_path):
    file, output, resident = tmp_path / "in.jsonl", tmp_path / "out.jsonl", []
    with file.open("w") as rows:
        for n in range(ROWS):
            row = {"custom_id": f"row-{n}", "url": "/v1/completions", "body": {"prompt": str(n)}}
            print(json.dumps(row), file=rows)
    async with await asyncio.get_running_loop().create_server(Echo, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        command = [sys.executable, "-m", "slotwise", "batch", file, url, "--output", output]
        command += ["--concurrency", str(CONCURRENCY)]
        assert await watch(command, resident, lambda: Echo.requests > ROWS // 2) == -9
        assert await watch(command, resident, lambda: False) == 0

    early = max(size for requests, size in resident if requests < ROWS // 20)
    peak = max(size for _, size in resident)
    print(f"{Echo.requests} requests; {early:.1f} MiB in the first twentieth, {peak:.1f} at most")
    assert peak < early + 8 and Echo.requests <= ROWS + CONCURRENCY
    seen = bytearray(ROWS)
    with output.open() as rows:
        for row in map(json.loads, rows):
            n = int(row["response"]["body"]["prompt"])
            assert row["custom_id"] == f"row-{n}"
            seen[n] += 1
    assert seen.count(1) == ROWS
