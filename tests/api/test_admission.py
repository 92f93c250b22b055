import asyncio

import httpx
from fastapi import FastAPI

from serve.api.admission import LARGE_BODY_BYTES, Admission


def test_large_bodies_are_prepared_one_at_a_time_and_small_ones_pass_them():
    admission, entered, go_on = Admission(limit=10), [], asyncio.Event()
    app = FastAPI(dependencies=admission.dependencies())

    @app.post("/{size}")
    async def prepare(size: str):
        entered.append(size)
        if size == "large":
            await go_on.wait()

    async def main():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            body = {"prompt": "a" * LARGE_BODY_BYTES}
            both = asyncio.gather(*(client.post("http://test/large", json=body) for _ in range(2)))
            while admission.taken < 2:
                await asyncio.sleep(0)
            await client.post("http://test/small", json={"prompt": "a"})
            assert entered == ["large", "small"]
            go_on.set()
            await both
        assert (entered.count("large"), admission.taken) == (2, 0)

    asyncio.run(asyncio.wait_for(main(), 60))
