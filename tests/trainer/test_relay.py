"""Threads stand for hosts, over real sockets."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from traxel.trainer.distributed.relay import open_relay

N_HOSTS = 3


def open_on_every_host(alter=lambda index, values: values):
    """`alter` sees, and may change, what a host is told of the others' ports and tokens."""
    barrier, values = threading.Barrier(N_HOSTS, timeout=30), [None] * N_HOSTS

    def host(index):
        def gather(value):
            values[index] = value
            barrier.wait()
            everyones = list(values)
            barrier.wait()
            return alter(index, everyones) if isinstance(value, tuple) else everyones

        return open_relay(index, "127.0.0.1", "127.0.0.1", gather)

    with ThreadPoolExecutor(N_HOSTS) as threads:
        return list(threads.map(host, range(N_HOSTS)))


def exchange(relays, messages):
    with ThreadPoolExecutor(N_HOSTS) as threads:
        return list(threads.map(lambda relay, message: relay.gather(message), relays, messages))


def test_every_host_gets_every_message_in_the_hosts_order():
    relays = open_on_every_host()
    for messages in [b"chief", b"", b"x" * 20_000], [b"a", b"b", b"c"]:
        assert exchange(relays, messages) == [messages] * N_HOSTS


def test_a_caller_without_a_token_is_passed_over():
    def call_first(index, values):
        if index == 1:
            with socket.create_connection(("127.0.0.1", values[0][0])) as stray:
                stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        return values

    assert exchange(open_on_every_host(call_first), [b"a", b"b", b"c"]) == [[b"a", b"b", b"c"]] * N_HOSTS


def test_if_one_host_cannot_connect_none_has_a_relay():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))

        def mislead(index, values):
            return [(deaf.getsockname()[1], values[0][1]), *values[1:]] if index == 2 else values

        assert open_on_every_host(mislead) == [None] * N_HOSTS


def test_a_host_that_is_gone_is_noticed():
    chief = open_on_every_host()[0]
    with pytest.raises(ConnectionError, match="closed by another host"):
        chief.gather(b"a")
