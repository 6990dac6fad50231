"""The command line, with the sockets between hosts on loopback whatever this machine is called."""

import functools

from jax._src.lib import _jax

from attnlab.main import run

_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
run()
