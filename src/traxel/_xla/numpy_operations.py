"""NumPy forms of the JAX primitives that small feed-forward policies are made of."""

from collections.abc import Callable
from typing import Any

import numpy as np

Operation = Callable[..., Any]

_DTYPES = ("bool", "int8", "uint8", "int32", "float32")
_MATRIX_PRODUCT = (((1,), (0,)), ((), ()))

_ELEMENTWISE: dict[str, Operation] = {
    "abs": np.abs,
    "add": np.add,
    "eq": np.equal,
    "exp": np.exp,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_BITWISE: dict[str, Operation] = {"and": np.bitwise_and, "not": np.invert, "or": np.bitwise_or}


def numpy_operation(equation: Any, position: int) -> Operation:
    """Returns a function for one of a traced equation's outputs, or `NotImplemented`."""
    result = equation.outvars[position].aval
    if any(str(getattr(var.aval, "dtype", None)) not in _DTYPES for var in (*equation.invars, *equation.outvars)):
        return NotImplemented
    parameters, shape, dtype = equation.params, result.shape, result.dtype
    match equation.primitive.name:
        case name if name in _ELEMENTWISE and parameters.get("out_dtype") is None:
            return _ELEMENTWISE[name]
        case name if name in _BITWISE:
            return _BITWISE[name]
        case "div" if dtype == np.float32:
            return np.divide
        case "integer_pow":
            return lambda x: x ** parameters["y"]
        case "select_n" if equation.invars[0].aval.dtype == bool:
            return lambda which, if_false, if_true: np.where(which, if_true, if_false)
        case "convert_element_type":
            return lambda x: x.astype(dtype)
        case "dot_general" if parameters["dimension_numbers"] == _MATRIX_PRODUCT and _all_matrices(equation):
            return np.dot
        case "argmax":
            return lambda x: x.argmax(parameters["axes"][0]).astype(dtype)
        case "reduce_max":
            return lambda x: x.max(tuple(parameters["axes"]))
        case "reduce_or":
            return lambda x: np.bitwise_or.reduce(x, tuple(parameters["axes"]))
        case "reduce_sum":
            return lambda x: x.sum(tuple(parameters["axes"]), dtype)
        case "reshape" | "squeeze" if parameters.get("dimensions") is None or "new_sizes" not in parameters:
            return lambda x: x.reshape(shape)
        case "broadcast_in_dim":
            return _broadcast(equation.invars[0].aval.shape, shape, parameters["broadcast_dimensions"])
        case "iota":
            axis = parameters["dimension"]
            return lambda: _broadcast((shape[axis],), shape, (axis,))(np.arange(shape[axis], dtype=dtype))
        case "concatenate":
            return lambda *parts: np.concatenate(parts, parameters["dimension"])
        case "slice" if parameters["strides"] is None:
            box = tuple(map(slice, parameters["start_indices"], parameters["limit_indices"]))
            return lambda x: x[box]
        case "split":
            start = sum(parameters["sizes"][:position])
            part = (*[slice(None)] * parameters["axis"], slice(start, start + parameters["sizes"][position]))
            return lambda x: x[part]
    return NotImplemented


def _all_matrices(equation: Any) -> bool:
    return all(var.aval.ndim == 2 and var.aval.dtype == np.float32 for var in equation.invars)


def _broadcast(old_shape: tuple[int, ...], shape: tuple[int, ...], axes: tuple[int, ...]) -> Operation:
    sizes = dict(zip(axes, old_shape, strict=True))
    padded = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    if padded == shape:
        return lambda x: x.reshape(shape)
    return lambda x: np.broadcast_to(x.reshape(padded), shape)
