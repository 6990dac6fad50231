"""A model split into its structure and its parameters, for use under plain JAX transforms."""

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from attnlab.attention import Attention, AttentionLayer, Float32Param, HeadOutputs
from attnlab.attention.kernels.matmul import Linear
from attnlab.batch import Batch, fill_rows
from attnlab.config.resolve import names_in
from attnlab.config.settings import MAX_TOKENS
from attnlab.errors import UserError
from attnlab.models.interfaces import DecoderState
from attnlab.models.mixer_checks import check_mixers
from attnlab.models.positions import AbsolutePositions
from attnlab.models.seq2seq import Seq2Seq
from attnlab.models.transformer import Layer, Stack, StreamSite

# Flat, with names such as "encoder.stack.layers.0.self_attention.query.kernel". Checkpoints store
# them under these names, so renaming a module's attribute changes the workdir format.
Params = dict[str, jax.Array]
ModulePath = tuple[str | int, ...]
Modules = dict[ModulePath, nnx.Module]
_BY_TARGET_TOKEN = "target_table", "output_table", "output_bias"


class Site(NamedTuple):
    """A `HeadOutputs` module of the model."""

    layer: str  # the layer's name, such as decoder:3
    label: str  # "heads", or which part of the residual stream it is
    heads: int

    @property
    def names(self) -> list[str]:
        """The site's public names, as in decoder:3.0 and decoder:3.1, or decoder:3.mlp."""
        ends = range(self.heads) if self.label == "heads" else [self.label]
        return [f"{self.layer}.{end}" for end in ends]


def _sites(modules: Modules) -> dict[str, Site]:
    """Lists the sites by module name. Of several sets of heads in one layer, the first counts."""
    sites: dict[tuple[str, str], tuple[ModulePath, int]] = {}
    for path, module in modules.items():
        if isinstance(module, HeadOutputs):
            is_single = isinstance(modules.get(path[:-1]), Attention) and path[0] == "decoder"
            is_cross = "cross_attention" in path or (is_single and "self_attention" not in path)
            number = next((part for part in path if isinstance(part, int)), 0)
            label = module.label if isinstance(module, StreamSite) else "heads"
            layer = f"{'cross' if is_cross else path[0]}:{number}"
            sites.setdefault((layer, label), (path, module.count))
    return {_name(path): Site(*place, count) for place, (path, count) in sites.items()}


def _max_positions(modules: Modules) -> int | None:
    """The rows of the shortest table of learned positions."""
    encodings = (m for m in modules.values() if isinstance(m, AbsolutePositions))
    return min(
        (encoding.table.num_embeddings for encoding in encodings if encoding.table), default=None
    )


def _name(path: tuple[object, ...]) -> str:
    return ".".join(map(str, path))


def name_patterns(names: Iterable[str]) -> str:
    """Writes parameters' names for a message, and joins layers: layers.{0-3,7}.bias."""
    layers_of: dict[tuple[str, str], set[int]] = {}
    patterns = set()
    for name in names:
        if parts := re.fullmatch(r"(.*?\.)(\d+)(\..*)", name):
            layers_of.setdefault((parts[1], parts[3]), set()).add(int(parts[2]))
        else:
            patterns.add(name)
    patterns |= {before + _ranges(layers) + after for (before, after), layers in layers_of.items()}
    return ", ".join(sorted(patterns))


def frozen_names(patterns: str, names: Collection[str]) -> set[str]:
    """Lists the parameters that `train.freeze` names. Its patterns apply in order."""
    frozen: set[str] = set()
    for pattern in filter(None, names_in(patterns)):
        if not (matches := set(fnmatch.filter(names, pattern.removeprefix("-")))):
            examples = ", ".join(list(names)[:: -(-len(names) // 4)])
            raise UserError(
                f"train.freeze: no parameter's name matches {pattern!r}. They are like {examples}."
            )
        frozen = frozen - matches if pattern.startswith("-") else frozen | matches
    if len(frozen) == len(names):
        raise UserError("train.freeze leaves nothing to train. Add a pattern such as -*.sink.")
    return frozen


def _ranges(numbers: set[int]) -> str:
    firsts = sorted(number for number in numbers if number - 1 not in numbers)
    lasts = sorted(number for number in numbers if number + 1 not in numbers)
    text = ",".join(
        str(first) if first == last else f"{first}-{last}"
        for first, last in zip(firsts, lasts, strict=True)
    )
    return text if len(numbers) == 1 else f"{{{text}}}"


def _is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Tells a matrix from a bias or a gain, which also has two axes if each head has one."""
    if name.endswith(("kernel", "embedding")):
        return len(shape) > 1
    return sum(size > 1 for size in shape) > 1 and not name.endswith(("bias", "gain", "scale"))


class _OneKey(nnx.RngStream):
    """Gives the same key for every draw, for building a model of which only the shapes count.

    Under a trace, the time that Flax takes to count draws grows with the square of their number.
    For 30 layers, this saves two thirds of the time of building.
    """

    def __call__(self) -> jax.Array:
        return self.key[...]

    @classmethod
    def for_all(cls) -> nnx.Rngs:
        rngs = nnx.Rngs(0)
        rngs.default = cls(0, tag="default")  # type: ignore[attr-defined]
        return rngs


class GraphDefinition:
    """The structure of a model. Its constructor checks the settings, and computes nothing."""

    def __init__(self, make: Callable[[nnx.Rngs], Seq2Seq], without: Iterable[str] = ()) -> None:
        """The model lacks the parameters that match a pattern in `without`. They count as zeros."""
        self._make = make
        abstract = nnx.eval_shape(lambda: make(_OneKey.for_all()))
        modules: Modules = dict(nnx.iter_modules(abstract))  # type: ignore[arg-type]
        self.takes_packed_rows: bool = abstract.takes_packed_rows
        self.longest_output = abstract.longest_output
        self.max_positions = _max_positions(modules)
        self._has_position_table = self.max_positions is not None
        self.carries_state: bool = abstract.decoder.carries_state
        self.has_encoder = abstract.encoder is not None
        self.labels = abstract.labels
        self._hidden_token_count = len(abstract.hidden_tokens)
        self.reads_source_first = not (self.has_encoder or self.labels)  # and then the target
        self.sites = _sites(modules)
        # Each Transformer layer's mixer, with shapes in place of its weights, by the layer's path.
        self.mixers = {
            _name(path): module.self_attention
            for path, module in modules.items()
            if isinstance(module, Layer)
        }
        homes = {type(module).__module__.split(".")[0] for module in modules.values()}
        self.is_built_in = homes <= {"attnlab", "flax"}
        budgets = any(isinstance(m, Stack) and m.cache_budget for m in modules.values())
        self.packs_text = self.is_built_in and self.takes_packed_rows and not budgets
        self._definition, state = nnx.split(abstract)
        variables = dict(nnx.to_flat_state(state))
        for path, variable in variables.items():
            if not isinstance(variable, nnx.Param):
                raise ValueError(
                    f"{_name(path)} is not an nnx.Param. A part may hold only parameters: it gets "
                    f"randomness as a dropout_key, and makes constants where it uses them."
                )
        self._variables = variables
        self.why_positions_are_ignored = check_mixers(abstract)
        self.shapes = {
            _name(path): jax.ShapeDtypeStruct(variable.shape, variable.dtype)
            for path, variable in variables.items()
            if not any(fnmatch.fnmatchcase(_name(path), pattern) for pattern in without)
        }

        # Multi-head attention stacks a copy of its score's parameters for each head.
        stacked = tuple(
            _name((*path, "score", ""))
            for path, module in modules.items()
            if isinstance(module, AttentionLayer)
        )
        self.matrices = {
            name: _is_matrix(name, array.shape[name.startswith(stacked) :])
            for name, array in self.shapes.items()
        }
        self._kernels = {
            name
            for path, module in modules.items()
            if isinstance(module, Linear)
            and (name := _name((*path, "kernel"))) in self.shapes
            and self.shapes[name].ndim == 2
        }

    def __eq__(self, other: object) -> bool:
        """Equal graphs share compiled code. A graph with a user's part, which may have been edited,
        equals only itself.
        """
        if not (isinstance(other, GraphDefinition) and self.is_built_in and other.is_built_in):
            return self is other
        return self is other or (
            self.shapes == other.shapes and self._definition == other._definition
        )

    def __hash__(self) -> int:
        return hash(tuple(self.shapes))

    def layers_with_other_mixers(self, other: "GraphDefinition") -> list[str]:
        """Lists the layers whose mixer has another class, settings or shapes than in `other`."""

        def structure(graph: GraphDefinition, layer: str) -> object:
            shapes = {name: graph.shapes[name] for name in graph.mixer_parameters([layer])}
            return jax.tree.structure(graph.mixers.get(layer)), shapes

        return [layer for layer in self.mixers if structure(self, layer) != structure(other, layer)]

    def mixer_parameters(self, layers: Iterable[str]) -> list[str]:
        """Names the parameters of these layers' mixers, and of the convolutions before them."""
        starts = tuple(f"{x}.{part}" for x in layers for part in ("self_attention.", "mixer_taps"))
        return [name for name in self.shapes if name.startswith(starts)]

    @property
    def parameter_count(self) -> int:
        return self.count_parameters(self.shapes)

    def count_parameters(self, names: Iterable[str]) -> int:
        """Counts the numbers in these parameters, without the unused rows of hidden tokens."""
        count = 0
        for name in names:
            array = self.shapes[name]
            unused_rows = self._hidden_token_count if name in _BY_TARGET_TOKEN else 0
            count += array.size - unused_rows * math.prod(array.shape[1:])
        return count

    def initialise(self, seed: int) -> Params:
        state = nnx.state(self._make(nnx.Rngs(seed)))
        named = {_name(path): variable[...] for path, variable in nnx.to_flat_state(state)}
        return {name: named[name] for name in self.shapes}

    def transposed(self, params: Params) -> Params:
        """Stores each linear layer's kernel as `NAME.T`, with which a CPU decodes faster."""
        return dict(
            (f"{name}.T", array.T) if name in self._kernels else (name, array)
            for name, array in params.items()
        )

    @staticmethod
    def parameter(params: Params, name: str) -> jax.Array:
        return params[name] if name in params else params[f"{name}.T"].T

    def zero_carry(self, rows: int) -> list[np.ndarray]:
        """Makes zeros in the shapes of the decoder's recurrent state."""
        text = fill_rows([], rows, 1)
        state = jax.eval_shape(lambda params: self.bind(params).prefill(text, 1), self.shapes)
        return [np.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(state.moving)]

    def state_bytes(self, source_length: int, target_length: int) -> int:
        """Measures one hypothesis's decode state, in float32. A language model has no source."""

        def start(params: Params) -> DecoderState:
            if source_length and not self.labels:
                return self.bind(params).start(fill_rows([], 1, source_length), target_length)
            return self.bind(params).prefill(fill_rows([], 1, 1), target_length)

        arrays = jax.tree.leaves(jax.eval_shape(start, self.shapes))
        return sum(array.size * array.dtype.itemsize for array in arrays)

    @cached_property
    def reads_any_length(self) -> bool:
        """Whether its decode state stops growing, and it has no table of positions to outgrow."""
        if self._has_position_table or self.longest_output(0) is not None:
            return False
        return self.state_bytes(0, MAX_TOKENS) == self.state_bytes(0, 2 * MAX_TOKENS)

    @cached_property
    def site_features(self) -> dict[str, int]:
        sizes: dict[str, int] = {}

        def note(name: str) -> jax.tree_util.Partial:
            return jax.tree_util.Partial(lambda x, _: sizes.update({name: x.shape[-1]}))

        batch = Batch.of(*[fill_rows([], 1, 2)] * 2)
        jax.eval_shape(lambda params: self.bind(params, observe=note)(batch), self.shapes)
        return sizes

    def bind(
        self,
        params: Params,
        dtype: DTypeLike = jnp.float32,
        *,
        packed: bool = True,
        observe: Callable[[str], jax.tree_util.Partial] | None = None,
    ) -> Seq2Seq:
        """Makes the model that has these parameters, and computes in `dtype`.

        Args:
            params: they may also hold a site's `NAME.keep`, `NAME.patch` and `NAME.perturbation`.
            packed: whether a row may hold several sequences.
            observe: for a site's name, the function to call with its outputs and positions.
        """

        def fill(path: tuple[object, ...], variable: nnx.Variable) -> nnx.Variable:
            if (name := _name(path)) in self.shapes:
                value = self.parameter(params, name)
            else:
                value = jnp.zeros(variable.shape)
            # The tables stay in float32: a frequent token's gradient is a sum of many small terms.
            stays = len(path) == 1 or isinstance(variable, Float32Param)
            return variable.replace(value if stays else value.astype(dtype))

        filled = {path: fill(path, variable) for path, variable in self._variables.items()}
        model = nnx.merge(self._definition, nnx.from_flat_state(filled))
        model.dtype = dtype
        for path, module in nnx.iter_modules(model):
            if isinstance(module, Stack):
                module.packed = packed
            elif isinstance(module, Linear) and (name := _name((*path, "kernel.T"))) in params:
                module.hold_transposed(params[name])
            elif isinstance(module, HeadOutputs) and (name := _name(path)) in self.sites:
                for change in ("keep", "patch", "perturbation"):
                    setattr(module, change, nnx.data(params.get(f"{name}.{change}")))
                module.observe = nnx.data(observe and observe(name))
        return model
