"""The gallery: published mechanisms, each written as a user's plugin would be.

To change one, copy its file and list the copy in `plugins`. It may keep its name.
"""

from attnlab.mechanisms import block_sparse as block_sparse  # importing one registers it
from attnlab.mechanisms import cope as cope
from attnlab.mechanisms import delta_product as delta_product
from attnlab.mechanisms import differential as differential
from attnlab.mechanisms import forgetting as forgetting
from attnlab.mechanisms import gated_delta as gated_delta
from attnlab.mechanisms import kda as kda
from attnlab.mechanisms import mamba2 as mamba2
from attnlab.mechanisms import rwkv7 as rwkv7
from attnlab.mechanisms import shared_kv as shared_kv
from attnlab.mechanisms import sigmoid as sigmoid
from attnlab.mechanisms import stick_breaking as stick_breaking
from attnlab.mechanisms import value_residual as value_residual
