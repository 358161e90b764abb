# csrc/ascend/arguments.h describes these tuples. Tensors are addresses, and 0 is an absent one.
_Blocks = tuple[int, int, int]  # outer, length, inner
_ValidRows = tuple[int, int, int]
_Strided = tuple[int, int, int]  # Matrices or Vectors
_Groups = tuple[int, bool, bool, int, int, int, int]

FLOAT32: int
BFLOAT16: int
FLOAT16: int
CODES: int

def vector_cores() -> int: ...
def cube_cores() -> int: ...
def tile_holds_blocks(dtype: int, blocks: _Blocks, /) -> bool: ...
def amax_parts(dtype: int, blocks: _Blocks, /) -> int: ...
def amax(
    stream: int, dtype: int, blocks: _Blocks, x: int, valid: _ValidRows, target: float, out: int, /
) -> None: ...
def quantize(
    stream: int,
    dtype: int,
    blocks: _Blocks,
    x: int,
    valid: _ValidRows,
    target: float,
    hybrid: bool,
    codes: int,
    scale: int,
    /,
) -> None: ...
def encode(
    stream: int,
    dtype: int,
    blocks: _Blocks,
    x: int,
    valid: _ValidRows,
    scale: int,
    hybrid: bool,
    saturate: bool,
    codes: int,
    /,
) -> None: ...
def dequantize(
    stream: int, dtype: int, blocks: _Blocks, codes: int, scale: int, out: int, /
) -> None: ...
def multiply(
    stream: int,
    dtype: int,
    rows: int,
    columns: int,
    depth: int,
    groups: _Groups,
    a: _Strided,
    transpose_a: bool,
    b: _Strided,
    transpose_b: bool,
    accumulate: bool,
    sums: _Strided,
    /,
) -> None: ...
def finish(
    stream: int,
    dtype: int,
    rows: int,
    columns: int,
    groups: _Groups,
    sums: _Strided,
    row_scale: _Strided,
    column_scale: _Strided,
    bias: _Strided,
    out: _Strided,
    /,
) -> None: ...
