"""The asyncio client behind blocking methods, so that one test can try both clients."""

import asyncio
import threading

import snapreg.aio


class Awaited:
    def __init__(self, *arguments, **options):
        self._client = snapreg.aio.Client(*arguments, **options)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def __getattr__(self, name):
        async def call(arguments, options):
            return await getattr(self._client, name)(*arguments, **options)

        return lambda *arguments, **options: asyncio.run_coroutine_threadsafe(
            call(arguments, options), self._loop
        ).result()

    def close(self):
        self.__getattr__("close")()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
