"""Streams of an `AsyncLLM`, held at a known point without relying on timing."""

import asyncio


async def last(outputs):
    return [output async for output in outputs][-1]


async def begun_and_paused(engine, prompts, params, mode):
    """Each has given its first output, and none has ended."""
    await engine.pause_generation("in_place")
    streams = [engine.generate(prompt, params) for prompt in prompts]
    firsts = asyncio.gather(*map(anext, streams))
    while engine._service.stats.waiting < len(streams):
        await asyncio.sleep(0.01)
    await engine.continue_generation()
    await firsts
    await engine.pause_generation(mode)
    return streams
