"""Matrix products as a CPU runs them fastest: `a @ b` or `a @ b.T`, from bf16 operands to a float32 result.

XLA takes a slow float32 path for `a.T @ b`, which every weight's gradient is. So this is a pass over the traced
program, after differentiation. It serves every layer, a plug-in's too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jaxtyping import Array

# XLA otherwise drops barriers before it fuses, and a loop that both computes and transposes is not vectorised.
COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander", "xla_cpu_prefer_vector_width": 512}
_SMALLEST = 2**21  # multiplications. A smaller product is left as it is
_NARROWEST = 32  # a product with a shorter side gains less from bf16 than its casts cost


@functools.cache
def has_bf16() -> bool:
    """Known on Linux alone. Elsewhere `train.precision` can say so."""
    flags = Path("/proc/cpuinfo")
    return flags.exists() and "avx512_bf16" in flags.read_text()


def with_cpu_products(function: Callable[..., Any], *, bf16: bool) -> Callable[..., Any]:
    """`function` of arrays, to be compiled with `COMPILER_OPTIONS`. A product that asks for a precision keeps it."""

    @functools.wraps(function)
    def rewritten(*arguments: Any) -> Any:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*arguments)
        flat = core.jaxpr_as_fun(_program(traced, bf16))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(results), flat)

    return rewritten


def _program(part: Any, bf16: bool) -> Any:
    """Also takes any parameter of an equation, since those of loops and branches hold programs."""
    if isinstance(part, core.Jaxpr):
        return part.replace(eqns=[_equation(equation, bf16) for equation in part.eqns])
    if isinstance(part, core.ClosedJaxpr):
        return part.replace(jaxpr=_program(part.jaxpr, bf16))
    return tuple(_program(each, bf16) for each in part) if type(part) is tuple else part


def _equation(equation: core.JaxprEqn, bf16: bool) -> core.JaxprEqn:
    settings = equation.params
    if equation.primitive is not core.primitives.dot_general_p:
        return equation.replace(params={name: _program(value, bf16) for name, value in settings.items()})
    arrays: list[Any] = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    a, b, result = arrays
    left, right = _operands(a, b, settings["dimension_numbers"])
    if any(array.dtype != jnp.float32 for array in arrays) or result.size * left.size(left.inner) < _SMALLEST:
        return equation
    is_wide = min(left.size(left.free), left.size(left.inner), right.size(right.free)) >= _NARROWEST
    dtype = jnp.bfloat16 if bf16 and is_wide and not settings["precision"] else jnp.float32
    if dtype == jnp.float32 and left.ends_in_inner:
        return equation
    (call,) = jax.make_jaxpr(lambda a, b: _product(a, b, settings["dimension_numbers"], dtype))(a, b).eqns
    return equation.replace(primitive=call.primitive, params=call.params)


class _Operand(NamedTuple):
    array: Any
    inner: Sequence[int]  # the axes that are summed over
    stack: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(self.array.ndim) if axis not in (*self.inner, *self.stack)]

    @property
    def ends_in_inner(self) -> bool:
        return self.array.ndim - 1 in self.inner

    def shape(self, axes: Sequence[int]) -> list[int]:
        return [self.array.shape[axis] for axis in axes]

    def size(self, axes: Sequence[int]) -> int:
        return math.prod(self.shape(axes))

    def matrices(self, rows: Sequence[int], columns: Sequence[int], dtype: Any) -> Array:
        """Reshaped behind a barrier, or XLA would fold the transposition back into the product."""
        moved = lax.optimization_barrier(self.array.astype(dtype)).transpose(*self.stack, *rows, *columns)
        shape = [*([self.size(self.stack)] if self.stack else []), self.size(rows), self.size(columns)]
        return lax.optimization_barrier(moved.reshape(1, *shape)).reshape(shape)


def _operands(a: Any, b: Any, dimensions: lax.DotDimensionNumbers) -> list[_Operand]:
    return [_Operand(*parts) for parts in zip((a, b), *dimensions, strict=True)]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _product(a: Array, b: Array, dimensions: lax.DotDimensionNumbers, dtype: Any) -> Array:
    """`lax.dot_general`."""
    left, right = _operands(a, b, dimensions)
    shape = [*left.shape(left.stack), *left.shape(left.free), *right.shape(right.free)]
    # With the sides swapped the result comes transposed. For a weight's gradient that is free: JAX transposes it again.
    if not left.ends_in_inner and (right.ends_in_inner or b.size <= a.size + math.prod(shape)):
        return _multiply(right, left, dtype).mT.reshape(shape)
    return _multiply(left, right, dtype).reshape(shape)


def _multiply(left: _Operand, right: _Operand, dtype: Any) -> Array:
    a = left.matrices(left.free, left.inner, dtype)
    rows, columns = (right.free, right.inner) if right.ends_in_inner else (right.inner, right.free)
    b = right.matrices(rows, columns, dtype)
    inner, stack = ([a.ndim - 1], [b.ndim - 2 + right.ends_in_inner]), [*range(a.ndim - 2)]
    return lax.optimization_barrier(lax.dot_general(a, b, (inner, (stack, stack)), preferred_element_type=jnp.float32))
