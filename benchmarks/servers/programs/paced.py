"""`paced PORT RATE CONNECTIONS FILE`: sends the requests in a file at a steady rate, however they are answered.

The file is a msgpack list. When its input closes, it prints how many a second were sent, and how many succeeded.
"""

import asyncio
import re
import sys
import time
from collections import Counter
from itertools import count, cycle
from pathlib import Path

import msgpack


async def main(port: int, rate: float, connections: int, messages: list[bytes]) -> None:
    started, numbers, following, statuses = time.perf_counter(), count(), cycle(messages), Counter[bytes]()

    async def send() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while True:
            await asyncio.sleep(started + next(numbers) / rate - time.perf_counter())
            writer.write(next(following))
            head = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.findall(rb"(?i)content-length: (\d+)", head)[0]))
            statuses[head[9:12]] += 1

    senders = [asyncio.create_task(send()) for _ in range(connections)]
    print("started", flush=True)
    await asyncio.to_thread(sys.stdin.read)
    seconds = time.perf_counter() - started
    print(statuses.total() / seconds, statuses[b"200"] / seconds)
    for sender in senders:
        sender.cancel()


if __name__ == "__main__":
    asyncio.run(
        main(int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3]), msgpack.unpackb(Path(sys.argv[4]).read_bytes()))
    )
