"""What opgap's own server puts around Prefect's application."""

import asyncio
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from opgap.flows.prefect.loopback import is_loopback

_PAUSES_SECONDS = 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2
Message = dict[str, Any]


def only_for_this_machine(app: Any) -> Any:
    """A web page could point its own name at this address, or post a form to it, and start runs."""
    from starlette.responses import PlainTextResponse

    async def guarded(scope: dict[str, Any], receive: Any, send: Any) -> None:
        headers = {name: it.decode("latin-1") for name, it in scope.get("headers", ())}
        host = headers.get(b"host", "")
        is_own = headers.get(b"origin", f"http://{host}").partition("://")[2] == host
        if scope["type"] == "lifespan" or (is_own and is_loopback(_name_in(host))):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await PlainTextResponse("Only this machine may ask.", 403)(scope, receive, send)

    return guarded


def _name_in(host: str) -> str | None:
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None


def ending_subscriptions(app: Any, is_stopping: asyncio.Event) -> Any:
    """Prefect sees only once a second that a subscriber has left, and the server would wait."""

    async def prompt(scope: dict[str, Any], receive: Any, send: Any) -> None:
        # Events that come in are left alone, since the last ones have still to be stored.
        if scope["type"] != "websocket" or not scope["path"].endswith("/events/out"):
            return await app(scope, receive, send)  # type: ignore[no-any-return]
        tasks = [*map(asyncio.create_task, (app(scope, receive, send), is_stopping.wait()))]
        try:
            ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await ended.pop()
        finally:
            for task in tasks:
                task.cancel()

    return prompt


class _Busy(Exception):
    pass


def asking_again(app: Any) -> Any:
    """Prefect answers 503 if SQLite was written meanwhile. Its clients ask again, its UI not."""

    async def patient(scope: dict[str, Any], receive: Any, send: Any) -> None:
        heard: list[Message] = []

        async def attempt(may_refuse: bool) -> None:
            replay = iter([*heard])

            async def listen() -> Message:
                if not (message := next(replay, None)):
                    heard.append(message := await receive())
                return message

            async def answer(message: Message) -> None:
                if message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE and not may_refuse:
                    raise _Busy
                await send(message)

            await app({**scope}, listen, answer)

        if scope["type"] != "http":
            return await app(scope, receive, send)  # type: ignore[no-any-return]
        for pause in _PAUSES_SECONDS:
            try:
                return await attempt(may_refuse=False)
            except _Busy:
                await asyncio.sleep(pause)
        return await attempt(may_refuse=True)

    return patient
