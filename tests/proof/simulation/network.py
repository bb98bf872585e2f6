"""In place of gRPC: channels, servers and calls, as far as the generated stubs and the serving code use them.

A call keeps order each way. Messages pass as they are, without being serialized.
"""

import asyncio
from collections import deque
from functools import partial

from google.protobuf.text_format import MessageToString
from grpc import StatusCode
from grpc.aio import EOF, AioRpcError, Metadata, UsageError

from tests.proof.simulation.chance import DELAY
from tests.proof.simulation.loop import Process, this_process

_CANCEL = object()


def _error(code, details):
    return AioRpcError(code, Metadata(), Metadata(), details)


class Network:
    """A `transfer.rpc.channels.Network`. A server's address is its host."""

    def __init__(self, loop, chance, log):
        self.loop, self.chance, self.log = loop, chance, log
        self.servers, self.calls = {}, {}
        self._context = Process(loop, "network").context

    def open_channel(self, address, credentials):
        return Channel(self, address)

    def open_server(self, host, credentials):
        return Server(self, host), host

    def at(self, when, callback, *arguments):
        """What is on its way does not stall with its sender."""
        self.loop.call_at(when, callback, *arguments, context=self._context)

    def after(self, seconds, callback, *arguments):
        self.at(self.loop.now + seconds, callback, *arguments)

    def disconnect(self, process):
        for address, server in list(self.servers.items()):
            if server.process is process:
                del self.servers[address]
                for watcher in server.watchers:
                    # A channel may notice only after a successor has the address.
                    self.after(self.chance.pick((1, 80, 80)) * self.chance.delay(), _settle, watcher)
        for call in list(self.calls):
            if process in (call.client, call.server):
                call.break_off()


def _settle(future):
    if not future.done():
        future.set_result(None)


class Server:
    def __init__(self, network, address):
        self._network, self._address = network, address
        self.process, self.handlers, self.watchers = this_process(), {}, []

    def add_generic_rpc_handlers(self, handlers):
        """The stubs register each handler in both ways."""

    def add_registered_method_handlers(self, service, handlers):
        self.handlers |= {f"/{service}/{name}": handler for name, handler in handlers.items()}

    async def start(self):
        self._network.servers[self._address] = self

    async def stop(self, grace):
        await asyncio.sleep(grace)
        self._network.disconnect(self.process)


class Channel:
    def __init__(self, network, address):
        self.network, self.address = network, address
        self._closed = False
        self._reached = None
        self._changed = network.loop.create_future()

    def unary_unary(self, path, **codecs):
        return partial(self._ask, path)

    def unary_stream(self, path, **codecs):
        return partial(self._stream, path)

    def stream_stream(self, path, **codecs):
        return partial(self._call, path)

    def reach(self):
        """The server that has the address by now, if any."""
        server = self.network.servers.get(self.address)
        if server and not self._reached:
            self._reached = server
            server.watchers.append(self._changed)
        return server

    async def wait_for_state_change(self, state):
        await self._changed

    async def close(self):
        self._closed = True
        _settle(self._changed)
        for call in [call for call in self.network.calls if call.channel is self]:
            call.cancel()

    def _call(self, path, metadata=None):
        if self._closed:
            raise UsageError("Channel is closed.")
        return Call(self, path)

    async def _ask(self, path, request, timeout, metadata):  # noqa: ASYNC109
        call = self._call(path)
        try:
            async with asyncio.timeout(timeout):
                await call.write(request)
                reply = await call.read()
                call.finish()
                return reply
        except TimeoutError:
            raise _error(StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded") from None
        finally:
            call.cancel()

    def _stream(self, path, request, metadata):
        call = self._call(path)
        call.send(request)
        return call


class _Inbox:
    """What has arrived at one end of a call. `end` is EOF or an error, and follows the messages."""

    def __init__(self, loop):
        self._loop, self._messages, self._waiter = loop, deque(), None
        self.end = None
        self.last_arrival = 0.0

    def put(self, message):
        if self.end is None:
            if message is EOF or isinstance(message, BaseException):
                self.end = message
            else:
                self._messages.append(message)
            if self._waiter:
                _settle(self._waiter)

    async def get(self):
        if not self._messages and self.end is None:
            self._waiter = self._loop.create_future()
            await self._waiter
        if self._messages:
            return self._messages.popleft()
        if self.end is EOF:
            return EOF
        raise self.end


class Call:
    """The client's end of a call, and the link to the server's."""

    def __init__(self, channel, path):
        self.channel, self._path, self._network = channel, path, channel.network
        self.client, self.server = this_process(), None
        network, self._method = self._network, path.rpartition("/")[2]
        self._requests, self._replies = _Inbox(network.loop), _Inbox(network.loop)
        self._handler = None
        self._connected = True
        network.calls[self] = None
        if self._method == "Read" and network.chance.strikes("read error"):
            network.after(4 * DELAY * network.chance.random(), self.break_off)

    async def write(self, message):
        if self._replies.end is not None:
            raise asyncio.InvalidStateError("RPC already finished.")
        self.send(message)

    def read(self):
        return self._replies.get()

    def __aiter__(self):
        return self

    async def __anext__(self):
        if (message := await self.read()) is EOF:
            raise StopAsyncIteration
        return message

    def finish(self):
        self._replies.put(EOF)

    def cancel(self):
        if self._replies.end is None:
            self._replies.put(asyncio.CancelledError())
            self._carry(self._requests, self._at_server, _CANCEL)
        self._network.calls.pop(self, None)

    def break_off(self):
        """What is on its way is lost. Each end hears of it in its own time."""
        if self._connected:
            self._connected, network = False, self._network
            network.after(network.chance.delay(), self._replies.put, _error(StatusCode.UNAVAILABLE, "broken"))
            network.after(network.chance.delay(), self._at_server, _CANCEL)

    def send(self, message):
        network, chance = self._network, self._network.chance
        self._transmit(self._requests, self._at_server, message)
        if self._method == "Session" and message.starts and chance.strikes("broken session"):
            network.after(12 * DELAY * chance.random(), self.break_off)
        elif self._method == "Lease" and message.HasField("open") and chance.strikes("duplicate"):
            # As from a proxy that retries: a second call, whose replies nobody reads.
            twin = Call(self.channel, self._path)
            twin._carry(twin._requests, twin._at_server, message)

    def reply(self, message):
        self._transmit(self._replies, self._replies.put, message)

    def _transmit(self, inbox, deliver, message):
        network = self._network
        if network.log and self._method != "Status":
            text = MessageToString(message, as_one_line=True) or "(empty)"
            text = text.partition(" admissions {")[0]  # Their times are real ones, which no seed repeats.
            network.log(f"{this_process().name}: {self._method} at {self.channel.address}: {text}")
        if self._method in ("Hello", "Fetch", "Lease") and network.chance.strikes("loss"):
            # A stream skips no message, so all after it are lost too. Only timers can end this call.
            self._connected = False
        self._carry(inbox, deliver, message)
        if self._method == "Lease" and network.chance.strikes("duplicate"):
            self._carry(inbox, deliver, message)

    def _carry(self, inbox, deliver, message):
        if self._connected:
            network = self._network
            inbox.last_arrival = max(inbox.last_arrival, network.loop.now + network.chance.delay())
            network.at(inbox.last_arrival, self._arrive, deliver, message)

    def _arrive(self, deliver, message):
        if self._connected:
            deliver(message)

    def _at_server(self, message):
        if message is _CANCEL:
            self._requests.put(EOF)
            if self._handler:
                self._handler.cancel()
            return
        self._requests.put(message)
        if self._handler is None:
            if (server := self.channel.reach()) is None:
                return self.break_off()
            self.server = server.process
            self._handler = server.process.spawn(self._serve(server.handlers[self._path], message))

    async def _serve(self, handler, first):
        """Any exception but an abort fails the schedule."""
        context, last = _Context(self._requests.get, self.reply), EOF
        try:
            if handler.unary_unary:
                return self.reply(await handler.unary_unary(first, context))
            await (handler.unary_stream or handler.stream_stream)(first, context)
        except AioRpcError as error:
            last = error
        self._carry(self._replies, self._replies.put, last)


class _Context:
    """The server's end of a call."""

    def __init__(self, read, reply):
        self.read, self._reply = read, reply

    async def write(self, message):
        self._reply(message)

    async def abort(self, code, details):
        raise _error(code, details)
